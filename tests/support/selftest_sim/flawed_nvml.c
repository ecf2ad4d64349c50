/* Stands before the simulated NVML, and distorts some of its answers. The other calls go straight through. */
#define _GNU_SOURCE
#include <dlfcn.h>

#include "flaw.h"

typedef unsigned long long u64;
#define SOUND(name, ...) ((__typeof__(&name))dlsym(RTLD_NEXT, #name))(__VA_ARGS__)

int nvmlDeviceGetSamples(void *d, int type, u64 since, int *value_type, unsigned *count, u64 (*rows)[2]) {
    int error = SOUND(nvmlDeviceGetSamples, d, type, since, value_type, count, rows);
    for (unsigned i = 0; !error && rows && i < *count; i++) rows[i][1] *= flaw("FLAW_RING_SCALE", 1);
    return error;
}

int nvmlDeviceGetMemoryInfo_v2(void *d, u64 out[5]) {
    int error = SOUND(nvmlDeviceGetMemoryInfo_v2, d, out);
    out[4] *= flaw("FLAW_MEMORY_SCALE", 1);
    return error;
}

/* A mask changes the pids, as a container sees them on a driver that gives the host's. */
int nvmlDeviceGetComputeRunningProcesses_v3(void *d, unsigned *count, u64 (*rows)[3]) {
    int error = SOUND(nvmlDeviceGetComputeRunningProcesses_v3, d, count, rows);
    for (unsigned i = 0; !error && rows && i < *count; i++) {
        rows[i][0] ^= (u64)flaw("FLAW_PID_MASK", 0);
        rows[i][1] *= flaw("FLAW_MEMORY_SCALE", 1);
    }
    return error;
}

int nvmlDeviceGetProcessUtilization(void *d, unsigned (*rows)[8], unsigned *count, u64 since) {
    int error = SOUND(nvmlDeviceGetProcessUtilization, d, rows, count, since);
    for (unsigned i = 0; !error && i < *count; i++)
        if (rows[i][0]) rows[i][0] ^= (unsigned)flaw("FLAW_PID_MASK", 0);
    return error;
}
