-- The allocation table. A row is one holder, a run or a lease, on one device from `since` to `until`.
--
-- A run's row has the columns of `runs` (see runs.py), and a lease's has those that apply, with `run` NULL.
-- In the columns below, a second is that of one device, slice or share. Multiply by `share` for whole boards.
--
--   held          used + idle + unmeasured; 0 for a lease
--   suspended     the part of `unmeasured` in which the job was suspended
--   reserved      the seconds of a lease's GPUs with no job; 0 for a run
--   down          the seconds of a lease's GPUs that were down or in quarantine; such a row is not `selected`
--   lost          the part of `held` whose work HTCondor did not commit, which is the end of a run
--   joules        the measured energy; `without_energy` has the seconds that lack a figure for it
--   charged       the part of this row that its holder pays for, from 0 to 1
--   gpus          the number of devices that the row stands for
--   lease         the lease that is vacant, or that this job of its holder fills
--   runs          the runs that it stands for, in one row of each run; `wait` is in one row of each job
--   span_since    the start of its span: its `month`, or its `day` if the table is daily, or the latest cut
--   model_name    the model with the MIG profile

CREATE VIEW run_allocations AS
SELECT h.* EXCLUDE (since, until, gpus, wait),
    coalesce(p.since, h.since) AS since,
    coalesce(p.until, h.until) AS until,
    h.gpus * coalesce(fraction, 1) AS gpus,
    if(p.holding IS NULL, 1, (p.until - p.since) / (ended - started)) * coalesce(fraction, 1) AS part_of_run,
    h.gpus * run_seconds * part_of_run AS held,
    h.gpus * coalesce(fraction * p.measured * p.average, run_measured * h.average, 0) AS used,
    h.gpus * greatest(coalesce(fraction * p.measured * (1 - p.average), run_measured * (1 - h.average)), 0) AS idle,
    greatest(held - used - idle, 0) AS unmeasured,
    h.gpus * coalesce(fraction * piece_suspended, run_suspended) AS suspended,
    0::DOUBLE AS reserved,
    0::DOUBLE AS down,
    started + (ended - started) * run_committed / greatest(run_seconds, 1e-9) AS committed_until,
    if(outcome IS NOT DISTINCT FROM 'running', 0, held * least(1,
        greatest(coalesce(p.until, h.until) - committed_until, 0)
            / (coalesce(p.until, h.until) - coalesce(p.since, h.since)))) AS lost,
    -- The timeline has no power, so energy is divided by the time in which the job was not suspended.
    if(run_suspended > 0, (held - suspended) / h.gpus / greatest(run_seconds - run_suspended, 1e-9), part_of_run)
        AS part_of_energy,
    run_joules * part_of_energy AS joules,
    h.gpus * run_without_energy * part_of_energy AS without_energy,
    if(flocked, 0, coalesce(charged, 1)) AS charged,
    lease,
    if(position = 0 AND coalesce(is_first, true), stands_for, 0) AS runs,
    if(runs > 0 AND started = h.since, h.wait, NULL) AS wait
FROM holdings h LEFT JOIN apportioned p USING (holding);

-- A lease pays only for the time in which the history is known to have every run.
CREATE VIEW certain_vacancies AS
SELECT * REPLACE (
    greatest(since, getvariable('certain').since) AS since, least(until, getvariable('certain').until) AS until)
FROM vacancies
WHERE greatest(since, getvariable('certain').since) < least(until, getvariable('certain').until);

CREATE TABLE lease_allocations AS
SELECT * EXCLUDE (gpus_down), gpus * (until - since) AS reserved, gpus_down * (until - since) AS down,
    gpus > 0 AS selected, false AS flocked, 1 AS part, 1 AS charged, 0 AS lost,
    0 AS held, 0 AS used, 0 AS idle, 0 AS unmeasured, 0 AS suspended, 0 AS joules, 0 AS without_energy, 0 AS runs
FROM cut_at_spans('certain_vacancies');

-- Each owner, group, project and machine has one spelling.
CREATE MACRO respelled(relation) AS TABLE
SELECT * REPLACE (
    coalesce(getvariable('spellings').owner[owner], owner) AS owner,
    coalesce(getvariable('spellings').acct_group[acct_group], acct_group) AS acct_group,
    coalesce(getvariable('spellings').project[project], project) AS project,
    coalesce(getvariable('spellings').machine[machine], machine) AS machine)
FROM query_table(relation);

-- Runs without dates have no span.
CREATE VIEW allocations AS
WITH holders AS (FROM run_allocations UNION ALL BY NAME FROM lease_allocations)
SELECT a.*,
    span_since, day, month,
    if(profile IS NULL OR contains(model, profile), model, coalesce(model, 'MIG') || ' ' || profile) AS model_name
FROM respelled('holders') a
LEFT JOIN span_days ON utc_day = floor(since / 86400)::BIGINT AND span_since <= since AND since < span_until;
