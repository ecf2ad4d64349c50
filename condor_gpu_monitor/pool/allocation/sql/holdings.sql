-- The first step: each run's hold on each of its devices, within the period. runs.py describes `runs`.
-- An interval is from `since` up to `until`, in Unix time.

-- A run counts for the part of it that lies in the period. One without dates counts only if that has no ends.
CREATE VIEW period_runs AS
SELECT *,
    greatest(started, getvariable('period').since) AS since,
    least(ended, getvariable('period').until) AS until
FROM runs
WHERE ended > getvariable('period').since AND started < getvariable('period').until AND ended > started
    AND (started > 0 OR NOT getvariable('is_bounded'));

-- A run whose ad names no model gets the model and share that other runs had on the same device.
CREATE TABLE known_models AS
SELECT device, max({'model': model, 'profile': profile, 'share': share, 'part': part}) AS known
FROM period_runs
WHERE model IS NOT NULL AND device IN (SELECT device FROM period_runs WHERE model IS NULL)
GROUP BY device;

-- A job that flocked ran on another pool's GPU, unless this pool's own jobs ran on that machine too.
CREATE TABLE machines AS
SELECT machine, bool_and(remote_pool IS NOT NULL) OR machine IS NULL AS is_remote FROM period_runs GROUP BY machine;

-- A holding is one run on one device. It has a `device` only if it is known to have been there at that time.
CREATE VIEW holdings AS
SELECT *, hash(machine, device, uuid, model, profile) AS place
FROM (
    SELECT r.* REPLACE (
            coalesce(model, known.model) AS model,
            if(known IS NULL, profile, known.profile) AS profile,
            coalesce(known.share, share) AS share,
            coalesce(known.part, part) AS part,
            if(started > 0 AND gpus = 1, r.device, NULL) AS device),
        (run::HUGEINT << 32) + position AS holding,
        remote_pool IS NOT NULL AND coalesce(machine, '') IN (
            SELECT coalesce(machine, '') FROM machines WHERE is_remote) AS flocked
    FROM period_runs r
    LEFT JOIN known_models k ON k.device = if(model IS NULL, r.device, NULL));

-- Cuts the intervals of a relation wherever another with the same `scope` begins or ends.
-- The pieces that are simultaneous have the same `segment`.
CREATE MACRO segments(intervals) AS TABLE
WITH moments AS MATERIALIZED (
    SELECT scope, moment, row_number() OVER everywhere AS segment, lead(moment) OVER everywhere AS next_moment
    FROM (SELECT DISTINCT scope, unnest([since, until]) AS moment FROM query_table(intervals))
    WINDOW everywhere AS (ORDER BY scope, moment))
SELECT spread.*, moment AS since, next_moment AS until
FROM (
    SELECT i.* EXCLUDE (scope, since, until), unnest(range(opening.segment, closing.segment)) AS segment
    FROM query_table(intervals) i
    JOIN moments opening ON opening.scope = i.scope AND opening.moment = i.since
    JOIN moments closing ON closing.scope = i.scope AND closing.moment = i.until) spread
JOIN moments USING (segment);

-- Later steps fill these tables where they apply. A holding in one of them is there with all its time.
-- `charged` is the part of its share that it pays for, and `fraction` is the part that fills `lease`.
CREATE TABLE shared_holdings (holding HUGEINT, since DOUBLE, until DOUBLE, charged DOUBLE);
CREATE TABLE leased_holdings (
    holding HUGEINT, since DOUBLE, until DOUBLE, charged DOUBLE, lease BIGINT, fraction DOUBLE);
-- The number of a lease's GPUs that had no job: in a row, either working `gpus` or `gpus_down`.
CREATE TABLE vacancies (
    reservation INT, lease BIGINT, owner TEXT, acct_group TEXT, project TEXT, machine TEXT, gpu TEXT,
    model TEXT, profile TEXT, share DOUBLE, since DOUBLE, until DOUBLE, gpus DOUBLE, gpus_down DOUBLE);
