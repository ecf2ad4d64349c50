/* A job with a known load.
 *
 *     gpu_load [-d IDS] [-k KIND] [-m MANAGED_MIB] [-s SM_PER_BUSY] SECONDS:BUSY[,BUSY...]:MIB[,MIB...] ...
 *
 * It runs each step in turn on the devices in IDS or CUDA_VISIBLE_DEVICES. A list gives each device its
 * own value. KIND is a number from enum kind. */
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include "world.h"

static int journal, targets[MAX_DEVICES], target_count;
static volatile sig_atomic_t stopped_by;

static void on_signal(int number) { stopped_by = number; }

static int find_device(const char *id) {
    if (!strncmp(id, "CUDA", 4)) id += 4; /* HTCondor 23.9 leaves the prefix on */
    bool by_ordinal = id[0] >= '0' && id[0] <= '9';
    for (int i = 0; devices[i].uuid[0]; i++) {
        struct device *d = &devices[i];
        if (d->present && (by_ordinal ? d->parent < 0 && d->cuda == atoi(id) : !strncmp(d->uuid, id, strlen(id)))) return i;
    }
    fprintf(stderr, "gpu_load: no device %s\n", id);
    exit(2);
}

/* The nth value of a list, or its last. */
static double nth(const char *list, int n) {
    char *end;
    double value = strtod(list, &end);
    return n && *end == ',' ? nth(end + 1, n - 1) : value;
}

/* The driver gives the monitor pids of the monitor's namespace, whatever a container calls its own.
 * A pool keeps its /proc beside the journal for this. */
static int outer_pid(void) {
    char path[4096], pid[16] = "";
    snprintf(path, sizeof path, "%s.proc/self", getenv("SIMULATED_GPUS"));
    return readlink(path, pid, sizeof pid - 1) > 0 ? atoi(pid) : getpid();
}

static void announce(int kind, const char *busy, double sm, const char *memory, double managed) {
    for (int i = 0; i < target_count; i++)
        dprintf(journal, "load\t%d\t%.6f %d %d %g %g %g %g\n", targets[i], now(), outer_pid(), kind, nth(busy, i),
                sm * nth(busy, i), nth(memory, i), managed);
}

int main(int argc, char **argv) {
    char *ids = getenv("CUDA_VISIBLE_DEVICES");
    int kind = COMPUTE;
    double managed = 0, sm = 0.5;
    for (int option; (option = getopt(argc, argv, "d:k:m:s:")) != -1;) {
        if (option == 'd') ids = optarg;
        if (option == 'k') kind = atoi(optarg);
        if (option == 'm') managed = atof(optarg);
        if (option == 's') sm = atof(optarg);
    }
    setenv("SIMULATED_GPUS", "/sim/journal", 0);
    journal = open(getenv("SIMULATED_GPUS"), O_WRONLY | O_APPEND);
    if (journal < 0) return perror("gpu_load"), 2;
    replay_journal();
    for (char *id = ids ? strtok(strdup(ids), ", ") : NULL; id; id = strtok(NULL, ", ")) targets[target_count++] = find_device(id);

    signal(SIGTERM, on_signal);
    double deadline = now();
    for (int i = optind; i < argc && !stopped_by; i++) {
        char *busy = strchr(argv[i], ':') + 1;
        announce(kind, busy, sm, strchr(busy, ':') + 1, managed);
        deadline += atof(argv[i]);
        struct timespec until = {deadline, (deadline - (long)deadline) * 1e9};
        clock_nanosleep(CLOCK_BOOTTIME, TIMER_ABSTIME, &until, NULL);
    }
    announce(-1, "0", 0, "0", 0);
    signal(SIGTERM, SIG_DFL);
    return stopped_by ? raise(stopped_by) : 0;
}
