-- The view `hours`. A row is one cause on one device from `since` to `until`, with `seconds` of a whole board.
-- Rows may share an interval, as a run's used and idle seconds do. The other columns are as in `allocations`,
-- with a `detail` in words, and `after_expiry` where the holder kept the GPU after its `lease` expired.

CREATE MACRO with_profile(model, profile) AS
    if(profile IS NULL OR contains(model, profile), model, coalesce(model, 'MIG') || ' ' || profile);

-- The seconds in which any GPU job waited, up to each moment at which that changed.
CREATE TABLE waiting AS
WITH changes AS (
    SELECT moment, sum(change) AS change
    FROM (SELECT unnest([since, until]) AS moment, unnest([1, -1]) AS change FROM demand WHERE jobs > 0
        UNION ALL SELECT -1, 0)
    GROUP BY moment),
steps AS (
    SELECT moment::DOUBLE AS moment, (sum(change) OVER (ORDER BY moment) > 0)::INT AS is_waiting,
        lead(moment, 1, moment) OVER (ORDER BY moment) - moment AS length
    FROM changes)
SELECT moment, is_waiting, sum(is_waiting * length) OVER (ORDER BY moment) - is_waiting * length AS waited FROM steps;

CREATE VIEW free_hours AS
WITH free AS (
    SELECT u.*, closing.waited + closing.is_waiting * (until - closing.moment)
        - opening.waited - opening.is_waiting * (since - opening.moment) AS wanted
    FROM (FROM unheld WHERE cause = 'free') u
    ASOF JOIN waiting opening ON since >= opening.moment
    ASOF JOIN waiting closing ON until >= closing.moment)
SELECT * EXCLUDE (wanted) REPLACE (unnest(['free-with-demand', 'free']) AS cause),
    amount * share * unnest([wanted, until - since - wanted]) AS seconds
FROM free;

-- Gives rows of `unheld` the columns of `hours`.
CREATE MACRO as_hours(relation) AS TABLE
SELECT u.* EXCLUDE (amount, share), span_since, day, month, false AS after_expiry, getvariable('selects_all') AS selected
FROM respelled(relation) u
JOIN span_days ON utc_day = floor(since / 86400)::BIGINT AND span_since <= since AND since < span_until;

CREATE VIEW unavailable AS SELECT *, amount * share * (until - since) AS seconds FROM unheld WHERE cause != 'free';
CREATE VIEW unheld_hours AS FROM free_hours UNION ALL FROM unavailable;

-- A surplus GPU's measured time is taken from its idle time first, as in `report idle`.
CREATE VIEW held_hours AS
WITH divided AS (
    SELECT a.* REPLACE (coalesce(a.lease, o.lease) AS lease), o.lease NOTNULL AND a.lease IS NULL AS after_expiry,
        (used + idle) * surplus AS extra
    FROM held_allocations a
    LEFT JOIN overstays o ON o.holding = a.holding AND o.expires <= since)
SELECT run, selected, device, gpu, machine, model, profile, since, until, span_since, day, month,
    owner, acct_group, project, schedd, job_id, outcome, attributes, lease, after_expiry,
    unnest(if(backfill, ['backfill'], ['used', 'idle', 'unmeasured', 'surplus'])) AS cause,
    boards * unnest(if(backfill, [held],
        [used - greatest(extra - idle, 0), greatest(idle - extra, 0), unmeasured, extra])) AS seconds
FROM divided;

CREATE VIEW hours AS
SELECT *, with_profile(model, profile) AS model_name
FROM (FROM held_hours UNION ALL BY NAME FROM as_hours('unheld_hours'))
WHERE seconds > 1e-6;

-- Each device or row of an inventory, with the `gpus` that it stands for in whole boards.
CREATE VIEW installed_intervals AS
SELECT machine, model, profile, gpu, device, memory, capability, share AS gpus, is_transient,
    greatest(since, getvariable('counted').since) AS since, least(until, getvariable('counted').until) AS until
FROM gpu_states WHERE since < until AND until > getvariable('counted').since AND since < getvariable('counted').until
UNION ALL BY NAME
SELECT machine, model, profile, gpus, false AS is_transient, since, until FROM inventory;

-- The same, with adjoining intervals joined. Most devices have no break, and their rows need no sorting.
CREATE VIEW installed AS
WITH summed AS MATERIALIZED (
    SELECT machine, model, profile, gpu, device, max(memory) AS memory, max(capability) AS capability, gpus, is_transient,
        min(since) AS since, max(until) AS until, abs(max(until) - min(since) - sum(until - since)) > 1e-3 AS has_break
    FROM installed_intervals WHERE device NOTNULL GROUP BY ALL),
chained AS (
    SELECT *, round(until - sum(until - since) OVER (PARTITION BY device, model, gpus ORDER BY since), 3) AS chain
    FROM installed_intervals WHERE device IN (SELECT device FROM summed WHERE has_break))
SELECT *, with_profile(model, profile) AS model_name
FROM (
    SELECT * EXCLUDE (has_break) FROM summed WHERE device NOT IN (SELECT device FROM summed WHERE has_break)
    UNION ALL
    SELECT machine, model, profile, gpu, device, max(memory), max(capability), gpus, is_transient, min(since), max(until)
    FROM chained GROUP BY machine, model, profile, gpu, device, gpus, is_transient, chain
    UNION ALL BY NAME FROM installed_intervals WHERE device IS NULL);
