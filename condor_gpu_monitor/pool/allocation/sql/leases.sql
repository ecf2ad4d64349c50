-- Which jobs fill each lease, and which of its GPUs have no job. leases.py makes the tables that this reads.
-- A reservation is a lease's time on a `gpu_set`: one named GPU, or a count of one kind. They fill in the order of their ids.

-- A lease is for its owner's jobs, and for those of its group and that group's subgroups.
CREATE MACRO is_for(holder_user, holder_group, job_user, job_group) AS
    (job_user != '' AND job_user = holder_user)
    OR (holder_group != '' AND starts_with(job_group || '.', holder_group || '.'));

-- The GPUs that each holding pays for at each moment. Earlier runs with no ad are spread over their interval.
CREATE VIEW paid_gpus AS
SELECT holding, place, device, machine, job_user, job_group, started, ended,
    {'started': started, 'job': hash(global_job_id), 'position': position} AS priority,
    coalesce(s.since, h.since) AS since,
    coalesce(s.until, h.until) AS until,
    coalesce(charged, 1) AS charged,
    gpus * part * coalesce(charged, 1) * run_seconds / (ended - started) AS gpus
FROM holdings h
LEFT JOIN shared_holdings s USING (holding)
JOIN job_holders j ON j.owner IS NOT DISTINCT FROM h.owner AND j.acct_group IS NOT DISTINCT FROM h.acct_group
WHERE started > 0 AND NOT flocked;

-- At each moment, the holder's jobs fill one reservation after another, and no job fills two with one GPU.
-- Where they are too many, those that started first do, whatever the order of the input.
-- The relation has rows of reservations, of holdings and of outages, each with a scope, an interval and GPUs.
-- The result has a row for each holding's part in each lease and outside any, and one for each reservation.
-- That has its GPUs that are not filled, and of those that could fill it, the ones that are `busy` with
-- anyone's jobs and the ones that are `unusable`, which is busy or down.
CREATE MACRO fill_leases(intervals) AS TABLE
WITH RECURSIVE
    cut AS MATERIALIZED (FROM segments(intervals)),
    jobs AS (SELECT * EXCLUDE (reservation) FROM cut WHERE reservation IS NULL),
    supply AS (SELECT segment, reservation, since, until, gpus FROM cut WHERE reservation IS NOT NULL),
    fitting AS MATERIALIZED (
        SELECT segment, holding, priority, reservation, supply.gpus AS capacity, jobs.gpus, device,
            is_for(holder_user, holder_group, job_user, job_group) AS is_holders
        FROM jobs JOIN supply USING (segment) JOIN reservations USING (reservation)
        WHERE jobs.machine IS NULL
            OR hash(gpu_set, place) IN (SELECT hash(gpu_set, place) FROM fitting_places)),
    turns AS MATERIALIZED (
        SELECT *, max(turn) OVER (PARTITION BY segment, holding) AS last_turn
        FROM (
            SELECT *, dense_rank() OVER (PARTITION BY segment ORDER BY reservation) AS turn
            FROM fitting WHERE is_holders AND gpus > 0)),
    filling AS (
        SELECT DISTINCT segment, holding, 0::BIGINT AS turn, last_turn, NULL::INT AS reservation,
            0::DOUBLE AS taken, gpus AS available
        FROM turns
        UNION ALL
        SELECT segment, holding, turn, last_turn, reservation, taken, available - taken
        FROM (
            SELECT f.segment, f.holding, f.turn + 1 AS turn, f.last_turn, t.reservation, available,
                if(t.reservation IS NULL, 0, greatest(0, least(available, capacity + available
                    - sum(available) OVER (PARTITION BY f.segment, t.reservation ORDER BY t.priority, f.holding))))
                    AS taken
            FROM filling f
            LEFT JOIN turns t ON t.segment = f.segment AND t.holding = f.holding AND t.turn = f.turn + 1
            WHERE f.turn < f.last_turn AND available > 1e-9)),
    filled AS MATERIALIZED (SELECT segment, holding, reservation, taken FROM filling WHERE taken > 1e-9)
SELECT holding, jobs.since, jobs.until, charged, lease, round(sum(taken / jobs.gpus), 9) AS fraction
FROM filled JOIN jobs USING (segment, holding) JOIN reservations USING (reservation)
GROUP BY ALL
UNION ALL BY NAME
SELECT holding, since, until, charged, round(1 - coalesce(taken / gpus, 0), 9) AS fraction
FROM jobs LEFT JOIN (SELECT segment, holding, sum(taken) AS taken FROM filled GROUP BY ALL) USING (segment, holding)
WHERE holding IS NOT NULL AND fraction > 0
UNION ALL BY NAME
SELECT segment, reservation, since, until, gpus - coalesce(taken, 0) AS unfilled,
    coalesce(taken, 0) AS taken, coalesce(busy, 0) AS busy, coalesce(unusable, 0) AS unusable
FROM supply
LEFT JOIN (SELECT segment, reservation, sum(taken) AS taken FROM filled GROUP BY ALL) USING (segment, reservation)
LEFT JOIN (
    SELECT segment, reservation, sum(busy) AS busy, sum(greatest(busy, down)) AS unusable
    FROM (
        SELECT segment, reservation, device,
            sum(if(holding IS NULL, 0, gpus)) AS busy, max(if(holding IS NULL, gpus, 0)) AS down
        FROM fitting GROUP BY ALL)
    GROUP BY ALL) USING (segment, reservation);

-- First come the runs whose device is known. An outage of a whole machine takes any number of GPUs.
CREATE TABLE on_leased_devices AS
FROM (
    FROM paid_gpus WHERE device IS NOT NULL
    UNION ALL BY NAME SELECT *, if(device IS NULL, 'inf'::DOUBLE, 1) AS gpus FROM outages)
JOIN (SELECT DISTINCT place, hash(scope) AS scope FROM fitting_places) USING (place)
UNION ALL BY NAME SELECT hash(scope) AS scope, reservation, since, until, gpus FROM reservations;

CREATE TABLE fills AS FROM fill_leases('on_leased_devices');

-- What the holder doesn't fill is vacant as far as the machine has working GPUs of that kind free, and
-- earlier reservations haven't kept them. A machine of unknown size has room, unless it is down.
-- `down` is what would be vacant too, but for outages. Other people's jobs have the rest.
CREATE TABLE vacant_gpus AS
WITH wanted AS (
    SELECT f.* EXCLUDE (lease), r.lease, machine, model, profile, is_named, among, gpus,
        with_outages, if(with_outages, unusable, busy) AS occupied
    FROM fills f JOIN reservations r USING (reservation),
        (SELECT true UNION SELECT false FROM outages) cases(with_outages)),
claimed AS (
    SELECT *, if(is_named, greatest(least(unfilled, gpus - occupied), 0), unfilled) AS due FROM wanted),
granted AS (
    SELECT *, greatest(0, round(CASE
        WHEN isinf(occupied) THEN 0
        WHEN is_named OR among IS NULL THEN due
        ELSE least(due, among - occupied + due - sum(due) OVER (
            PARTITION BY hash(with_outages, segment, lower(machine), model, profile) ORDER BY reservation))
    END, 9)) AS vacant
    FROM claimed)
SELECT reservation, lease, machine, since, until,
    max(vacant) FILTER (with_outages) AS gpus,
    coalesce(max(vacant) FILTER (NOT with_outages) - max(vacant) FILTER (with_outages), 0) AS down,
    bool_or(with_outages AND vacant > 0 AND NOT is_named AND among IS NULL AND busy > taken + 1e-3) AS may_be_crowded
FROM granted GROUP BY reservation, lease, machine, since, until
HAVING max(vacant) > 1e-3;

DROP TABLE on_leased_devices;
