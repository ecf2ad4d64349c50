/* nvidia-smi, for the queries of selftest and its tests. Like the real one, it reads NVML. */
#include <dlfcn.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include "flaw.h"

#define NVML(name, ...) ((int (*)())dlsym(library, #name))(__VA_ARGS__)

static volatile sig_atomic_t interrupted;
static void interrupt(int number) { interrupted = 1; }

static void cell(int error, const char *format, double value) {
    if (error) printf(", [N/A]");
    else printf(format, value);
}

int main(int argc, char **argv) {
    if (argc == 2 && !strcmp(argv[1], "-L")) return puts("GPU 0: simulated"), 0;
    if (argc != 6 || strncmp(argv[1], "--id=", 5) ||
        strcmp(argv[2], "--query-gpu=timestamp,utilization.gpu,memory.used,power.draw") ||
        strcmp(argv[3], "--format=csv,noheader,nounits") || strcmp(argv[4], "-lms"))
        return puts("Invalid combination of input arguments."), 2;
    void *library = dlopen("libnvidia-ml.so.1", RTLD_NOW), *device;
    if (!library || NVML(nvmlInitWithFlags, 0) || NVML(nvmlDeviceGetHandleByUUID, argv[1] + 5, &device))
        return puts("No devices were found"), 6;
    for (signal(SIGINT, interrupt); !interrupted; usleep(1000 * atoi(argv[5]))) {
        unsigned rates[2] = {0}, milliwatts = 0;
        unsigned long long memory[5] = {0x02000028};
        struct timespec time;
        char date[32];
        clock_gettime(CLOCK_REALTIME, &time);
        strftime(date, sizeof date, "%Y/%m/%d %H:%M:%S", localtime(&time.tv_sec));
        printf("%s.%03ld", date, time.tv_nsec / 1000000);
        int error = NVML(nvmlDeviceGetUtilizationRates, device, rates);
        cell(error, ", %.0f", rates[0] * flaw("FLAW_SMI_UTILIZATION_SCALE", 1));
        int is_old = !dlsym(library, "nvmlDeviceGetNumaNodeId");
        error = is_old ? NVML(nvmlDeviceGetMemoryInfo, device, memory + 2) : NVML(nvmlDeviceGetMemoryInfo_v2, device, memory);
        cell(error, ", %.0f", memory[4] / 1048576.0 * flaw("FLAW_SMI_MEMORY_SCALE", 1));
        error = NVML(nvmlDeviceGetPowerUsage, device, &milliwatts);
        cell(error, ", %.2f", milliwatts / 1000.0 * flaw("FLAW_SMI_POWER_SCALE", 1));
        puts("");
        fflush(stdout);
    }
}
