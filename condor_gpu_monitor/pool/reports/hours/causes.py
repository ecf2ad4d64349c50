"""What a GPU's time can have gone to."""

# The owner of the hours that no user is responsible for.
SITE = "(site)"

# Each cause and its meaning, in the order in which reports list them.
CAUSES = {
    "used": "held by a job, and busy",
    "idle": "held by a job, and idle",
    "unmeasured": "held by a job, and not measured",
    "surplus": "given to a job that asked for fewer",
    "backfill": "held by a backfill job",
    "unrecorded": "held by a job whose run is not on record",
    "flocked-in": "held by another pool's job",
    "claimed": "claimed, with no job",
    "leased": "leased and empty",
    "blocked": "blocked by a stale context",
    "quarantine": "in quarantine",
    "offline": "offline, lost or missing",
    "draining": "draining",
    "closed": "closed to all jobs",
    "down": "its machine was down",
    "stranded": "free, with no CPU or memory left beside it",
    "free-with-demand": "free while GPU jobs waited",
    "free": "free, with no demand",
    "unknown": "nothing was recorded",
}
