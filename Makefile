# docs/testing.md says what each target needs.

PREFIX ?= /usr/local

.PHONY: all install uninstall package demo test cases race lint interop interop-full fuzz bench api clean

all:
	@scripts/build

# Under sudo, Go is often not on the PATH. What `make` has built is then installed as it is.
install: $(if $(shell command -v go),all)
	@scripts/install "$(DESTDIR)" "$(PREFIX)"

uninstall:
	@scripts/install --undo "$(DESTDIR)" "$(PREFIX)"

package: all
	@scripts/package

demo:
	@scripts/demo

test:
	go test ./...

cases:
	go test -count 1 -p 1 -tags cases ./test/interop/cases ./test/check ./test/sweep

race:
	go test -race ./...

lint:
	scripts/lint

interop:
	scripts/interop interop

interop-full:
	scripts/interop-full

fuzz:
	scripts/fuzz

bench:
	scripts/bench

api:
	go test ./internal/testkit/promise ./cmd/verbena -run TestPromised -record

clean:
	rm -rf bin lib share dist
