package verbs

import (
	"errors"
	"fmt"
	"reflect"
	"testing"

	"github.com/verbena-rdma/verbena/internal/driver"
)

// alike reports whether memory of one type can be read as the other, with the same meaning for each field.
func alike(a, b reflect.Type) bool {
	switch {
	case a == b:
		return true
	case a.Name() != b.Name() || a.Kind() != b.Kind():
		return false
	case a.Kind() != reflect.Struct:
		return a.Kind() <= reflect.Uint64
	case a.NumField() != b.NumField():
		return false
	}
	for i := range a.NumField() {
		if f, g := a.Field(i), b.Field(i); f.Name != g.Name || !alike(f.Type, g.Type) {
			return false
		}
	}
	return true
}

func TestTwinsAreAlike(t *testing.T) {
	for _, pair := range [][2]any{
		{Completion{}, driver.Completion{}}, {QPStatus{}, driver.QPStatus{}},
		{ProtectionError{}, driver.ProtectionError{}}, {RemoteError{}, driver.RemoteError{}},
	} {
		if !alike(reflect.TypeOf(pair[0]), reflect.TypeOf(pair[1])) {
			t.Errorf("%T and %T must have the same fields in the same order", pair[0], pair[1])
		}
	}
	if alike(reflect.TypeFor[SendWR](), reflect.TypeFor[driver.SendWR]()) {
		t.Error("types that differ pass for twins")
	}
	for public, inner := range map[any]any{
		OpSend: driver.OpSend, OpSendImm: driver.OpSendImm, OpSendInvalidate: driver.OpSendInvalidate,
		OpWrite: driver.OpWrite, OpWriteImm: driver.OpWriteImm, OpRead: driver.OpRead,
		OpCompareSwap: driver.OpCompareSwap, OpFetchAdd: driver.OpFetchAdd, OpLocalInvalidate: driver.OpLocalInvalidate,
		OpBind: driver.OpBind, OpFastRegister: driver.OpFastRegister, OpRecv: driver.OpRecv, OpRecvWriteImm: driver.OpRecvWriteImm,

		LocalWrite: driver.LocalWrite, RemoteWrite: driver.RemoteWrite, RemoteRead: driver.RemoteRead,
		RemoteAtomic: driver.RemoteAtomic, BindWindows: driver.BindWindows,

		RC: driver.RC, UC: driver.UC, UD: driver.UD, uint8(RetryForever): uint8(driver.RetryForever),

		StateReset: driver.StateReset, StateInit: driver.StateInit, StateRTR: driver.StateRTR, StateRTS: driver.StateRTS,
		StateSQError: driver.StateSQError, StateError: driver.StateError,

		EventQPFatal: driver.EventQPFatal, EventQPInvalidRequest: driver.EventQPInvalidRequest,
		EventQPAccessError: driver.EventQPAccessError, EventCQError: driver.EventCQError, EventSRQLimit: driver.EventSRQLimit,
		EventLastWQE: driver.EventLastWQE, EventPortDown: driver.EventPortDown, EventPortUp: driver.EventPortUp,

		CheckKey: driver.CheckKey, CheckRevoked: driver.CheckRevoked, CheckDomain: driver.CheckDomain,
		CheckRights: driver.CheckRights, CheckBounds: driver.CheckBounds,

		Success: driver.Success, LocalLengthError: driver.LocalLengthError, LocalOperationError: driver.LocalOperationError,
		LocalProtectionError: driver.LocalProtectionError, Flushed: driver.Flushed, BindError: driver.BindError,
		BadResponse: driver.BadResponse, LocalAccessError: driver.LocalAccessError,
		RemoteInvalidRequest: driver.RemoteInvalidRequest, RemoteAccessError: driver.RemoteAccessError,
		RemoteOperationalError: driver.RemoteOperationalError, RetryExceeded: driver.RetryExceeded,
		RNRRetryExceeded: driver.RNRRetryExceeded, GeneralError: driver.GeneralError,
	} {
		if p, i := reflect.ValueOf(public).Uint(), reflect.ValueOf(inner).Uint(); p != i || fmt.Sprint(public) != fmt.Sprint(inner) {
			t.Errorf("%T %v is %d, and its twin %v is %d", public, public, p, inner, i)
		}
	}
}

func TestADevicesErrorsAreFoundByTheirPublicTypes(t *testing.T) {
	local := &driver.ProtectionError{Check: driver.CheckBounds, Key: 7, Asked: driver.Range{Addr: 1, Length: 2}, Has: driver.RemoteRead}
	remote := &driver.RemoteError{Op: driver.OpRead, Key: 9, Answer: "no"}
	err := driver.Because(driver.Flushed, driver.Because(driver.RemoteAccessError, errors.Join(local, remote)))

	if status, _ := errors.AsType[Status](err); status != Flushed || !errors.Is(err, RemoteAccessError) || errors.Is(err, RetryExceeded) {
		t.Errorf("%v has the status %v", err, status)
	}
	want := ProtectionError{Check: CheckBounds, Key: 7, Asked: Range{Addr: 1, Length: 2}, Has: RemoteRead}
	if got, ok := errors.AsType[*ProtectionError](err); !ok || *got != want || got.Error() != local.Error() || !errors.Is(err, got) {
		t.Errorf("got %+v, want %+v", got, want)
	}
	if got, ok := errors.AsType[*RemoteError](err); !ok || *got != (RemoteError{Op: OpRead, Key: 9, Answer: "no"}) || got.Error() != remote.Error() {
		t.Errorf("got %+v, want %+v", got, remote)
	}
}
