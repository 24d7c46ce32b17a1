package main

import (
	"log"
	"sync"
	"syscall"
	"time"
)

// stockCrates reads with a blocking system call, as a C library would.
func stockCrates(count, rounds int, timeout time.Duration) (total int64) {
	var locks [100]struct {
		sync.Mutex
		count int64
	}
	silent, err := syscall.Socket(syscall.AF_INET, syscall.SOCK_DGRAM, 0)
	must(err)
	must(syscall.Bind(silent, &syscall.SockaddrInet4{Addr: [4]byte{127, 0, 0, 1}}))
	limit := syscall.NsecToTimeval(timeout.Nanoseconds())
	must(syscall.SetsockoptTimeval(silent, syscall.SOL_SOCKET, syscall.SO_RCVTIMEO, &limit))
	var tasks sync.WaitGroup
	for task := range count {
		tasks.Go(func() {
			held := &locks[task%len(locks)]
			for range rounds {
				held.Lock()
				time.Sleep(time.Millisecond)
				held.count++
				held.Unlock()
			}
			if _, err := syscall.Read(silent, make([]byte, 1)); err == nil {
				log.Fatal("a datagram arrived")
			}
		})
	}
	tasks.Wait()
	for index := range locks {
		total += locks[index].count
	}
	return total
}
