-- The time in which a sampled device was not wholly held by runs, and what the samples say of it.
-- `gpu_states` has the samples. A row of it is known by the hash of its device and its start.

CREATE TABLE devices AS
SELECT device, unnest(arg_max({'machine': machine, 'gpu_id': gpu_id, 'model': model, 'profile': profile,
    'share': share}, until))
FROM gpu_states GROUP BY device;

-- `boards` is the part of a board that each second of the row stands for. A run's ad may lack the model and
-- the share that the samples have.
CREATE VIEW held_allocations AS
SELECT a.* REPLACE (coalesce(a.model, d.model) AS model, if(a.model IS NULL, d.profile, a.profile) AS profile),
    charged * coalesce(d.share * part, a.share) AS boards
FROM allocations a LEFT JOIN devices d USING (device)
WHERE run NOTNULL AND NOT flocked;

-- One sweep along each device. A single running sum is quicker than two, so it has both the millionths of the
-- device that runs hold, in its lowest bits, and the start of the row of `gpu_states` that it is in, or 0.
CREATE TABLE unheld_pieces AS
WITH intervals AS (
    SELECT hash(device) AS scope, since, until, round(1e6 * held * part * charged / (until - since))::BIGINT AS step
    FROM allocations WHERE run NOTNULL AND device NOTNULL AND NOT flocked
    UNION ALL
    SELECT hash(device), since, until, since << 24 FROM gpu_states),
-- Most rows begin where another ends, so this halves the sweep's work.
steps AS (
    SELECT scope, moment, sum(step)::BIGINT AS step
    FROM (SELECT scope, unnest([since, until]) AS moment, unnest([step, -step]) AS step FROM intervals)
    GROUP BY ALL),
swept AS (
    SELECT scope, greatest(moment, getvariable('counted').since) AS since,
        least(lead(moment, 1, moment) OVER in_turn, getvariable('counted').until) AS until,
        (sum(step) OVER in_turn)::BIGINT AS level
    FROM steps
    WINDOW in_turn AS (PARTITION BY scope ORDER BY moment ROWS UNBOUNDED PRECEDING))
SELECT scope, since, until, level >> 24 AS start, 1 - level % (1 << 24) / 1e6 AS amount
FROM swept WHERE since < until AND start > 0 AND amount > 1e-3;

-- The claims that no run accounts for. A sample stands for the minutes after it, and the collector's ads are
-- older still, so a job is seen for a while after its run has ended. One that the archive last saw running has
-- not ended. A run that ended just before the period may not have been read.
CREATE TABLE open_claims AS
WITH claims AS (
    SELECT hash(device) AS scope, device, since AS start, until, unnest(claims, max_depth := 2),
        generate_subscripts(claims, 1) AS place
    FROM gpu_states WHERE state IN ('held', 'backfill', 'claimed')),
recorded AS (
    SELECT hash(global_job_id, device) AS job_on_device,
        max(ended + if(outcome = 'running', 60, getvariable('longest_lag'))) AS seen_until
    FROM runs WHERE remote_pool IS NULL OR machine IN (SELECT machine FROM machines WHERE NOT is_remote)
    GROUP BY ALL)
SELECT scope, start, job, owner, acct_group, project, schedd, pool, part,
    CASE WHEN job IS NULL THEN 'claimed' WHEN anywhere.seen_until >= until THEN 'unplaced'
        WHEN pool IS NULL THEN 'unrecorded' ELSE 'flocked-in' END AS cause,
    sum(part) OVER (PARTITION BY scope, start ORDER BY place) - part AS parts_before
FROM claims
LEFT JOIN recorded here ON here.job_on_device = hash(job, device)
LEFT JOIN recorded anywhere ON anywhere.job_on_device = hash(job, NULL::TEXT)
WHERE job IS NULL OR anywhere.seen_until >= until OR NOT coalesce(until <= here.seen_until,
    start < getvariable('counted').since AND until < getvariable('counted').since + getvariable('longest_lag')
        AND pool IS NULL AND list_contains(getvariable('read_schedds'), schedd));

-- The rows of `gpu_states` in few bytes, since there may be millions. `conditions` has what each says in full.
CREATE VIEW keyed_states AS
SELECT *, hash(device) AS scope, since AS start, hash(device, model, profile, share, condition, detail, owners) AS facts
FROM gpu_states;
CREATE TABLE conditions AS
SELECT DISTINCT ON (facts) facts, device, gpu, machine, model, profile, share, condition,
    CASE WHEN condition = 'blocked' THEN owners[1]
        WHEN condition NOT IN ('free', 'unknown') THEN getvariable('site') END AS owner,
    if(condition = 'stranded' AND owners != [], detail || ' by ' || array_to_string(owners, ', '), detail) AS detail
FROM keyed_states;
CREATE TABLE short_states AS
SELECT scope, start, until AS next_start, facts, state IN ('held', 'backfill') AS has_job, state = 'unknown' AS is_unknown
FROM keyed_states;

-- From a run's end to the next sample, its device was most likely as that sample shows it.
CREATE TABLE outlasting AS
SELECT s.scope, s.start, s.next_start
FROM (FROM short_states WHERE has_job) s
JOIN (FROM short_states WHERE NOT has_job AND NOT is_unknown) n ON n.scope = s.scope AND n.start = s.next_start
ANTI JOIN open_claims c ON c.scope = s.scope AND c.start = s.start;
CREATE OR REPLACE TABLE unheld_pieces AS
SELECT scope, since, until, amount,
    if(next_start NOTNULL AND until = least(next_start, getvariable('counted').until), next_start, start) AS start
FROM unheld_pieces LEFT JOIN outlasting USING (scope, start);
CREATE OR REPLACE TABLE unheld_pieces AS
SELECT unheld_pieces.*, facts FROM unheld_pieces JOIN short_states USING (scope, start);
CREATE OR REPLACE TABLE unheld_pieces AS FROM cut_at_spans('unheld_pieces');

-- `amount` is the part of the device, on average. Claims have theirs in turn, and its condition has the rest.
CREATE TABLE unheld AS
SELECT device, gpu, machine, model, profile, share, since, until, least(part, amount - parts_before) AS amount,
    cause, c.owner, acct_group, project, schedd, nullif(split_part(job, '#', 2), '') AS job_id, NULL::BIGINT AS lease,
    CASE cause WHEN 'flocked-in' THEN 'from the pool ' || pool WHEN 'unrecorded' THEN 'from the schedd ' || schedd END
        AS detail
FROM unheld_pieces JOIN open_claims c USING (scope, start) JOIN conditions USING (facts)
WHERE amount - parts_before > 1e-3;

INSERT INTO unheld BY NAME
SELECT conditions.* EXCLUDE (facts, condition), condition AS cause, since, until, amount - coalesce(parts, 0) AS amount
FROM unheld_pieces
LEFT JOIN (SELECT scope, start, sum(part) AS parts FROM open_claims GROUP BY ALL) USING (scope, start)
JOIN conditions USING (facts)
WHERE amount - coalesce(parts, 0) > 1e-3;

DROP TABLE unheld_pieces;
DROP TABLE short_states;
DROP TABLE outlasting;
