// Two ways to run CUDA's threads: as real ones for the sanitizers, or as fibres in a seeded order.
#pragma once
#include <stdio.h>
#include <stdlib.h>

constexpr unsigned MAX_THREADS = 512;
constexpr size_t STACK_BYTES = 1 << 16;

[[noreturn]] inline void fail(const char* why) {
    fprintf(stderr, "emulation: %s\n", why);
    _Exit(1);
}

#ifdef REAL_THREADS
#include <pthread.h>

static thread_local unsigned this_thread;

struct Barrier {
    pthread_barrier_t barrier;
    void expect(unsigned threads) { pthread_barrier_init(&barrier, nullptr, threads); }
    void wait() { pthread_barrier_wait(&barrier); }
};

inline void give_way() {}

inline void run_threads(unsigned count, unsigned /* seed */, void (*kernel)()) {
    static void (*body)();
    body = kernel;
    const auto start = [](void* index) -> void* {
        this_thread = reinterpret_cast<size_t>(index);
        body();
        return nullptr;
    };
    pthread_t threads[MAX_THREADS];
    for (size_t index = 0; index < count; ++index) {
        if (pthread_create(&threads[index], nullptr, start, reinterpret_cast<void*>(index))) fail("no thread");
    }
    for (size_t index = 0; index < count; ++index) pthread_join(threads[index], nullptr);
}

#else
#include <setjmp.h>
#include <ucontext.h>

static unsigned this_thread;
static unsigned runnable[MAX_THREADS], runnable_count;
// swapcontext makes a system call, so it only starts the fibres, and _longjmp switches between them.
static jmp_buf scheduler, suspended[MAX_THREADS];

inline void suspend() {
    if (!_setjmp(suspended[this_thread])) _longjmp(scheduler, 1);
}

inline void give_way() {
    runnable[runnable_count++] = this_thread;
    suspend();
}

struct Barrier {
    unsigned expected, arrived, waiting[MAX_THREADS];
    void expect(unsigned threads) { expected = threads, arrived = 0; }
    void wait() {
        waiting[arrived++] = this_thread;
        if (arrived == expected) {
            while (arrived) runnable[runnable_count++] = waiting[--arrived];
        }
        suspend();
    }
};

inline void run_threads(unsigned count, unsigned seed, void (*kernel)()) {
    static char stacks[MAX_THREADS][STACK_BYTES];
    static void (*body)();
    static unsigned finished, random_state;
    body = kernel, finished = 0, random_state = seed;
    for (this_thread = 0; this_thread < count; ++this_thread) {
        ucontext_t fibre;
        getcontext(&fibre);
        fibre.uc_stack = {stacks[this_thread], 0, STACK_BYTES};
        makecontext(&fibre, [] { give_way(), body(), ++finished, _longjmp(scheduler, 1); }, 0);
        if (!_setjmp(scheduler)) setcontext(&fibre);
    }
    // Choosing among the latest to become runnable lets one warp get far ahead of the others.
    const unsigned window = seed % 2 ? MAX_THREADS : 8;
    _setjmp(scheduler);
    if (runnable_count) {
        const unsigned choices = runnable_count < window ? runnable_count : window;
        unsigned& chosen = runnable[runnable_count - 1 - rand_r(&random_state) % choices];
        this_thread = chosen;
        chosen = runnable[--runnable_count];
        _longjmp(suspended[this_thread], 1);
    }
    if (finished < count) fail("deadlock at a barrier");
}
#endif
