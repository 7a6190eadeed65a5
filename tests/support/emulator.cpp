// Runs the CUDA kernels' sources on the CPU, for emulator.py. It reads launches from stdin until that ends.
//
// Each buffer is an allocation of its exact size, so that the sanitizer sees any overrun. Blocks run in a
// shuffled order, and so do a block's threads from one barrier to the next: a missing barrier changes the result.

#include <ucontext.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <numeric>
#include <random>
#include <vector>

using std::abs, std::max, std::min;

static struct { unsigned x; } blockIdx, blockDim, threadIdx;
static long long macros[16];  // The command line defines each of the kernels' macros as one of these.
static ucontext_t scheduler, *running;
static bool at_barrier;

#define __device__
#define __global__
#define __shared__ static
#define __launch_bounds__(...)
#define __float_as_uint std::bit_cast<unsigned>
#define __uint_as_float(bits) std::bit_cast<float>((unsigned)(bits))
#define to_float16(value) std::bit_cast<unsigned short>((_Float16)(value))
#define sinpif(x) (float)sin(M_PI * (x))
#define cospif(x) (float)cos(M_PI * (x))
#define atomicAdd(index, value) (*(index) += (value))

static void __syncthreads() {
    at_barrier = true;
    swapcontext(running, &scheduler);
}

namespace window_kernel {
#include "windows.cu"
}
namespace inplace_kernel {
#include "inplace_ops.cu"
}

static long long fields[32];
static std::minstd_rand generator;

static std::vector<unsigned> shuffled(unsigned count) {
    std::vector<unsigned> order(count);
    std::iota(order.begin(), order.end(), 0);
    std::shuffle(order.begin(), order.end(), generator);
    return order;
}

template <typename Arguments>
static Arguments arguments() {
    Arguments result;
    memcpy(&result, fields, sizeof result);
    return result;
}

static void run_window_block() {
    for (unsigned thread : shuffled(blockDim.x)) {
        threadIdx.x = thread;
        window_kernel::windows(arguments<window_kernel::Arguments>());
    }
}

static void run_inplace_thread() { inplace_kernel::inplace_ops(arguments<inplace_kernel::Arguments>()); }

static void run_inplace_block() {
    enum { STACK = 1 << 15 };
    static ucontext_t threads[inplace_kernel::MOST_THREADS];
    alignas(16) static char stacks[inplace_kernel::MOST_THREADS][STACK];
    memset(&inplace_kernel::statistics, 0x7F, sizeof inplace_kernel::statistics);
    for (unsigned n = 0; n < blockDim.x; n++) {
        getcontext(&threads[n]);
        threads[n].uc_stack = {stacks[n], 0, STACK};
        threads[n].uc_link = &scheduler;
        makecontext(&threads[n], run_inplace_thread, 0);
        threads[n].uc_stack = {};  // Or the sanitizer would forget what it knows of the stack at each switch.
    }
    for (unsigned waiting = blockDim.x; waiting;) {
        waiting = 0;
        for (unsigned thread : shuffled(blockDim.x)) {
            threadIdx.x = thread, running = &threads[thread], at_barrier = false;
            swapcontext(&scheduler, running);
            waiting += at_barrier;
        }
        if (waiting && waiting < blockDim.x) {
            fputs("only some threads of a block reached a barrier\n", stderr);
            exit(1);
        }
    }
}

static bool receive(void *into, size_t bytes) { return fread(into, 1, bytes, stdin) == bytes; }

int main() {
    struct { long long in_place, blocks, threads, result, bytes[3]; } launch;
    while (receive(&launch, sizeof launch) && receive(macros, sizeof macros) && receive(fields, sizeof fields)) {
        for (int n = 0; n < 3; n++) {
            fields[n] = (long long)malloc(launch.bytes[n]);
            receive((void *)fields[n], launch.bytes[n]);
        }
        blockDim.x = launch.threads;
        for (unsigned block : shuffled(launch.blocks)) {
            blockIdx.x = block;
            launch.in_place ? run_inplace_block() : run_window_block();
        }
        fputc('+', stdout);
        fwrite((void *)fields[launch.result], 1, launch.bytes[launch.result], stdout);
        fflush(stdout);
        for (int n = 0; n < 3; n++) free((void *)fields[n]);
    }
}
