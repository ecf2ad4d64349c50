/* The simulated machine. Its whole state is one append-only journal, named by SIMULATED_GPUS, which
 * tests and loads write and every client of the library replays. tests/support/nvidia.py has the format. */
#pragma once
#include <stdbool.h>

#define MAX_DEVICES 256
#define RING_SLOTS 72
#define IDLE_WATTS 50.0
#define BUSY_WATTS 250.0
#define FOREVER 1e18

enum kind { COMPUTE, GRAPHICS, MPS_CLIENT, MPS_SERVER };

/* One process's steady load on one device. */
struct stretch {
    int pid, kind;
    double start, end, busy, sm, memory, managed;
};

struct device {
    char uuid[96], model[96];
    double present, parent, bus, minor, cuda, memory, reserve, overhead, gpm, mig, mig_index;
    double gi, ci, gi_slices, ci_slices, period, error, hang, junk, silent, no_memory, no_samples;
    double gpm_error, sm_scale, ecc, xid, xid_count, created, delay, gpm_delay, numa;
    double clock_events, recovery_action, pcie_replays, memory_heat, no_fields;
    double remapped_corrected, remapped_uncorrected, remap_pending, remap_failed;
    double stuck_since, module_watts, energy_error, energy_frozen_at, cached_identity;
    double event_type, event_gi, error_after_event, fabric_state, fabric_status, hides_processes, empty_sizing;
    double reset_at, busy_at_reset;
    struct stretch *stretches;
    int stretch_count;
    double past_busy, past_sm; /* seconds, from stretches that were dropped */
};

struct driver {
    char version[96], clock[96];
    double error, hang, step, even, loaded, per_ci_gpm, latency, spins, stalled_until, start_seconds, late;
};

extern struct device devices[MAX_DEVICES];
extern struct driver driver;

double now(void);
void replay_journal(void);
void end_dead_processes(struct device *);
/* The nth device that is no slice, or NULL. */
struct device *board_at(unsigned n);
/* Whether `part`'s load shows on `whole`: itself, its slices, and the slices of its GPU instance. */
bool shows_on(const struct device *part, const struct device *whole);
double overlap(const struct stretch *, double start, double end);
/* Busy or SM seconds of one device alone. */
double busy_between(const struct device *, double start, double end);
double total_until(const struct device *, double end, bool sm);
/* The busy seconds of a whole board, which its energy follows. */
double board_busy_until(const struct device *, double end);
