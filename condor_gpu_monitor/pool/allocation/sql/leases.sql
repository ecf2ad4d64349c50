-- Which jobs fill each lease, and which of its GPUs have no job. leases.py makes the tables that this reads.
-- A reservation is one named GPU of a lease, or its count of one kind. They fill in the order of their ids.

-- When each reservation holds, and for how many GPUs. Time that a lease is not to pay for comes off here.
CREATE VIEW reserved_gpus AS
SELECT scope, reservation, since, until, gpus FROM reservations;

-- A lease is for its owner's jobs, and for those of its group and that group's subgroups.
CREATE MACRO is_for(holder_user, holder_group, job_user, job_group) AS
    (job_user != '' AND job_user = holder_user)
    OR (holder_group != '' AND starts_with(job_group || '.', holder_group || '.'));

-- The GPUs that each holding pays for at each moment. Earlier runs with no ad are spread over their interval.
CREATE VIEW paid_gpus AS
SELECT holding, place, device, machine, job_user, job_group, started, ended,
    coalesce(s.since, h.since) AS since,
    coalesce(s.until, h.until) AS until,
    coalesce(charged, 1) AS charged,
    gpus * part * coalesce(charged, 1) * run_seconds / (ended - started) AS gpus
FROM holdings h
LEFT JOIN shared_holdings s USING (holding)
JOIN job_holders j ON j.owner IS NOT DISTINCT FROM h.owner AND j.acct_group IS NOT DISTINCT FROM h.acct_group
WHERE started > 0 AND NOT flocked;

-- At each moment, the holder's jobs fill one reservation after another, and no job fills two with one GPU.
-- The relation has rows of reservations and rows of holdings, each with a scope, an interval and GPUs.
-- The result has a row for each holding's part in each lease and outside any, and one for each reservation
-- with the GPUs that are not filled and the `busy` GPUs, anyone's, that could fill it.
CREATE MACRO fill_leases(intervals) AS TABLE
WITH RECURSIVE
    cut AS MATERIALIZED (FROM segments(intervals)),
    jobs AS (SELECT * EXCLUDE (reservation) FROM cut WHERE holding IS NOT NULL),
    supply AS (SELECT segment, reservation, since, until, gpus FROM cut WHERE holding IS NULL),
    fitting AS MATERIALIZED (
        SELECT segment, holding, reservation, supply.gpus AS capacity, jobs.gpus,
            is_for(holder_user, holder_group, job_user, job_group) AS is_holders
        FROM jobs JOIN supply USING (segment) JOIN reservations USING (reservation)
        WHERE jobs.machine IS NULL
            OR hash(reservation, place) IN (SELECT hash(reservation, place) FROM fitting_places)),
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
                    - sum(available) OVER (PARTITION BY f.segment, t.reservation ORDER BY f.holding)))) AS taken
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
WHERE fraction > 0
UNION ALL BY NAME
SELECT segment, reservation, since, until, gpus - coalesce(taken, 0) AS unfilled,
    coalesce(taken, 0) AS taken, coalesce(busy, 0) AS busy
FROM supply
LEFT JOIN (SELECT segment, reservation, sum(taken) AS taken FROM filled GROUP BY ALL) USING (segment, reservation)
LEFT JOIN (SELECT segment, reservation, sum(gpus) AS busy FROM fitting GROUP BY ALL) USING (segment, reservation);

-- First come the runs whose device is known.
CREATE TABLE on_leased_devices AS
SELECT scope, paid_gpus.*
FROM paid_gpus JOIN (SELECT DISTINCT place, scope FROM fitting_places) USING (place)
WHERE device IS NOT NULL
UNION ALL BY NAME FROM reserved_gpus;

CREATE TABLE first_fill AS FROM fill_leases('on_leased_devices');

-- What the holder doesn't fill is vacant as far as the machine has GPUs of that kind free, and earlier
-- reservations haven't kept them. Other people's jobs have the rest. A machine of unknown size has room.
CREATE TABLE first_vacancies AS
WITH wanted AS (
    SELECT f.* EXCLUDE (lease), r.lease, machine, model, profile, is_named, among,
        if(is_named, greatest(least(unfilled, gpus - busy), 0), unfilled) AS due
    FROM first_fill f JOIN reservations r USING (reservation))
SELECT reservation, lease, machine, since, until,
    round(if(is_named OR among IS NULL, due, least(due, among - busy + due - sum(due) OVER (
        PARTITION BY segment, lower(machine), model, profile ORDER BY reservation))), 9) AS gpus,
    NOT is_named AND among IS NULL AND busy > taken + 1e-3 AS may_be_crowded
FROM wanted
QUALIFY gpus > 1e-3;

-- A run whose device is unknown may have been on its holder's lease, which must not pay for that time again.
-- It takes vacant GPUs at the time at which it ran, among the leases of one owner or top-level group.
CREATE TABLE on_unknown_devices AS
WITH holders AS (
    SELECT *, if(holder_group = '', 'user ' || holder_user, split_part(holder_group, '.', 1)) AS holder_scope
    FROM reservations),
unplaced AS (FROM paid_gpus WHERE device IS NULL),
candidates AS (
    SELECT holding, holder_scope, reservation, h.since, h.until, started, ended, place, u.machine
    FROM unplaced u JOIN holders h ON job_user = holder_user AND job_user != ''
    UNION ALL
    SELECT holding, holder_scope, reservation, h.since, h.until, started, ended, place, u.machine
    FROM unplaced u JOIN holders h ON split_part(job_group, '.', 1) = holder_scope
    WHERE is_for('', holder_group, '', job_group)),
chosen AS (
    SELECT holding, arg_min(holder_scope, reservation) AS scope FROM candidates
    WHERE since < ended AND started < until
        AND (machine IS NULL OR hash(reservation, place) IN (SELECT hash(reservation, place) FROM fitting_places))
    GROUP BY holding)
SELECT * FROM chosen JOIN unplaced USING (holding)
UNION ALL BY NAME
SELECT holder_scope AS scope, reservation, v.since, v.until, v.gpus
FROM first_vacancies v JOIN holders USING (reservation)
WHERE holder_scope IN (SELECT scope FROM chosen);

CREATE TABLE second_fill AS FROM fill_leases('on_unknown_devices');

INSERT INTO leased_holdings
SELECT holding, since, until, charged, lease, fraction
FROM (FROM first_fill UNION ALL FROM second_fill)
WHERE holding IS NOT NULL
QUALIFY count(lease) OVER (PARTITION BY holding) > 0;

-- Adjoining intervals in which nothing changes are one row.
INSERT INTO vacancies BY NAME
WITH remaining AS (
    SELECT reservation, since, until, round(unfilled, 9) AS gpus FROM second_fill WHERE unfilled > 1e-3
    UNION ALL
    SELECT reservation, since, until, gpus FROM first_vacancies ANTI JOIN second_fill USING (reservation)),
chained AS (
    SELECT *, round(until - sum(until - since) OVER (PARTITION BY reservation, gpus ORDER BY since), 3) AS chain
    FROM remaining)
SELECT reservation, lease, owner, acct_group, project, machine, gpu, model, profile, share, merged.*
    EXCLUDE (reservation, chain)
FROM (SELECT reservation, gpus, chain, min(since) AS since, max(until) AS until FROM chained GROUP BY ALL) merged
JOIN reservations USING (reservation);

DROP TABLE on_leased_devices;
DROP TABLE first_fill;
DROP TABLE second_fill;
