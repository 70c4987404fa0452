package v4

import (
	"context"
	"log/slog"
	"slices"
	"time"
)

// ticksPerLease is how finely time is kept. Leases and the grace period are counted in ticks, and a ticker drops those
// that nobody takes. So a server that was stopped does not take its clients for dead.
const ticksPerLease = 16

func (s *Service) tickLength() time.Duration { return s.Lease / ticksPerLease }

func (s *Service) keepTime() {
	ticker := time.NewTicker(s.tickLength())
	defer ticker.Stop()
	for {
		select {
		case <-ticker.C:
			s.tick()
		case <-s.stop:
			return
		}
	}
}

// tick ends the clients whose leases have run out (RFC 5661 §8.3), and the grace period if that is due. It ends them at
// once, and not at the first conflict, since a local program that waits for a lock cannot ask.
func (s *Service) tick() {
	var expired, hadLocks []*client
	s.mu.Lock()
	s.ticks++
	for _, cl := range s.clients {
		if cl.calls > 0 {
			continue
		}
		cl.silent++
		if cl.silent > ticksPerLease {
			if cl.holding()&(holdsLocks|holdsDenials) != 0 {
				hadLocks = append(hadLocks, cl)
			}
			s.detach(cl)
			expired = append(expired, cl)
		} else if s.ticks%ticksPerLease == 0 {
			s.trimRecord(cl)
		}
	}
	s.tickGrace()
	if s.records != nil && s.saveError != nil { // the last write failed, so it is tried again
		s.version++
	}
	version := s.version
	s.lastAlive.locked.Store(s.rangeQuota.used > 0)
	s.unlock()
	s.saveThrough(version)
	s.lastAlive.renew()
	s.dismiss(expired...)
	for _, cl := range expired {
		if slices.Contains(hadLocks, cl) {
			s.logClient(slog.LevelWarn, "a client was silent for its whole lease, so its locks have ended", cl)
		} else {
			s.logClient(slog.LevelDebug, "a client was silent for its whole lease, and is forgotten", cl)
		}
	}
}

// logClient logs an event of a client, with what never changes about it.
func (s *Service) logClient(level slog.Level, event string, cl *client) {
	s.Logger.Log(context.Background(), level, event,
		"peer", cl.conn.Addr, "user", cl.conn.Who(cl.principal), "version", cl.version(), "name", shortName(cl.name))
}

// shortName cuts a client's name to what a person would read.
func shortName(name string) string { return name[:min(len(name), 120)] }
