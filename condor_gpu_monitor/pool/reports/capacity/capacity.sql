-- The capacity report's sums over `allocations`. figures.py makes the table `kinds`, and `keyed`, which
-- is `matched` with the `cells` of --by and their hash, `key`.

-- Each row under the names of its match in the inventory. `weight` turns its seconds into those of installed
-- GPUs, and `listed` is the part of its time for which the inventory has its GPU.
CREATE OR REPLACE VIEW matched AS
SELECT a.* REPLACE (k.machine AS machine, k.model AS model_name), weight, slice_memory, smaller_memory,
    CASE WHEN flocked OR k.periods = [] THEN 0 WHEN started = 0 OR k.periods IS NULL THEN 1 ELSE list_sum(
        [greatest(least(until, it.until) - greatest(since, it.since), 0) FOR it IN k.periods]) / (until - since)
    END AS listed
FROM allocations a
JOIN (SELECT * REPLACE (periods::STRUCT(since DOUBLE, until DOUBLE)[] AS periods) FROM kinds) k
    ON k.kind = hash(a.machine, a.model, a.profile, if(a.model IS NULL, gpu_id, NULL), share, part)
WHERE selected;

-- A run is judged for a smaller GPU by its peak memory and its average use, if it had a whole one.
CREATE OR REPLACE MACRO capacity_sums(keyed) AS TABLE
SELECT key, fsum(used * weight), fsum(idle * weight), fsum(unmeasured * weight), fsum(reserved * weight),
    fsum(held * weight * (1 - listed)), fsum(if(flocked, held * weight, 0)),
    fsum(sized), fsum(if(memory <= slice_memory AND average <= 3 / 7, sized, 0)),
    fsum(if(memory <= smaller_memory AND average <= 0.5, sized, 0)),
    count(wait), median(wait), quantile_disc(wait, 0.95), list(DISTINCT model_name) FILTER (slice_memory NOTNULL),
    any_value(cells)
FROM (
    SELECT *, if(slice_memory NOTNULL AND memory NOTNULL AND used + idle > 0, held, 0) AS sized
    FROM query_table(keyed))
GROUP BY key;

-- The most GPUs held at one time, in millionths. Runs that share a device hold at most all of it.
CREATE OR REPLACE MACRO capacity_peaks(keyed) AS TABLE
WITH changes AS NOT MATERIALIZED (
    SELECT key, device, round(1e6 * weight / part)::BIGINT AS whole,
        coalesce(device IN (SELECT device FROM holdings SEMI JOIN shared_holdings USING (holding)), false) AS is_shared,
        unnest([floor(since)::BIGINT, floor(until)::BIGINT]) AS moment,
        unnest([1, -1]) * round(1e6 * weight * held / (until - since))::BIGINT AS change
    FROM query_table(keyed) WHERE started > 0),
on_shared AS (
    SELECT key, device, moment, least(max(max(whole)) OVER (PARTITION BY key, device),
        sum(sum(change)) OVER (PARTITION BY key, device ORDER BY moment))::BIGINT AS level
    FROM changes WHERE is_shared GROUP BY key, device, moment),
levels AS (
    -- Within a second, ends come before starts. One integer sorts twice as fast as two columns.
    SELECT key, sum(change) OVER (
        PARTITION BY key ORDER BY 2 * moment + (change > 0)::INT ROWS UNBOUNDED PRECEDING) AS level
    FROM (
        SELECT key, moment, change FROM changes WHERE NOT is_shared
        UNION ALL
        SELECT key, moment, level - lag(level, 1, 0) OVER (PARTITION BY key, device ORDER BY moment) FROM on_shared))
SELECT key, max(level) / 1e6 AS peak FROM levels GROUP BY key;
