-- Gives each piece of a divided holding its part of the run's suspended, measured and used seconds.

CREATE TABLE run_pieces AS
SELECT pieces.*, started, ended, run_seconds, run_suspended, run_measured, run_average, busiest_average,
    average, timelines.timeline, pieces.since = holdings.since AS is_opening
FROM pieces JOIN (FROM holdings WHERE run IN (FROM divided_runs)) holdings USING (holding)
LEFT JOIN timelines USING (run);

-- What the run's timeline shows, within the piece and in all. `spare` is the idle time of its working steps.
CREATE VIEW timeline_sums AS
WITH steps AS (
    SELECT piece, step_measured AS measured, step_measured * step_average AS used,
        if(step_average > 0, measured - used, 0) AS spare,
        greatest(least(until, step_until) - greatest(since, step_since), 0) / (step_until - step_since) AS within
    FROM timeline_steps('run_pieces') WHERE step_average <= 1)
SELECT piece,
    sum(measured * within) AS own_measured, sum(used * within) AS own_used, sum(spare * within) AS own_spare,
    sum(measured) AS all_measured, sum(used) AS all_used, sum(spare) AS all_spare
FROM steps GROUP BY piece;

-- A run is divided by its timeline, if that averages to the run's own figure within a hundredth.
-- The timeline is rounded, so it is fitted to the run's totals, in a way that leaves its idle steps idle.
-- Measured time that it lacks counts at the run's average. Suspension lies in the unmeasured time.
CREATE VIEW by_timeline AS
SELECT piece,
    least(run_measured / all_measured, 1) AS scale,
    run_average * all_measured - all_used AS lacking_use,
    if(run_measured <= all_measured, 0, (run_measured - all_measured)
        * (until - since - own_measured) / greatest(run_seconds - all_measured, 1e-9)) AS untimed,
    own_measured * scale + untimed AS timed_measured,
    untimed * run_average + scale * (own_used + lacking_use * CASE
        WHEN lacking_use < 0 THEN own_used / all_used
        WHEN lacking_use < all_spare THEN own_spare / all_spare
        ELSE (own_measured - own_used) / greatest(all_measured - all_used, 1e-9)
    END) AS timed_used,
    run_suspended * greatest(until - since - timed_measured, 0)
        / greatest(run_seconds - run_measured, 1e-9) AS timed_suspended
FROM timeline_sums JOIN run_pieces USING (piece)
WHERE all_measured > 0 AND abs(run_average - all_used / all_measured) <= 0.01;

-- Any other run is divided by time. Its suspension lies first where another job had its GPU.
CREATE VIEW by_time AS
WITH totals AS (
    SELECT * EXCLUDE (timeline),
        sum((until - since) * fraction) OVER whole AS all_seconds,
        sum((until - since) * fraction * (1 - charged)) OVER whole AS displaced,
        is_opening AND row_number() OVER (whole ORDER BY since, lease) = 1 AS is_first
    FROM run_pieces WINDOW whole AS (PARTITION BY holding))
SELECT *,
    run_suspended * all_seconds / (ended - started) AS all_suspended,
    (until - since) * ((1 - charged) * least(all_suspended / greatest(displaced, 1e-9), 1)
        + charged * greatest(all_suspended - displaced, 0) / greatest(all_seconds - displaced, 1e-9)
    ) AS even_suspended,
    run_measured * ((until - since) * run_seconds / (ended - started) - even_suspended)
        / greatest(run_seconds - run_suspended, 1e-9) AS even_measured
FROM totals;

-- A timeline is of all the run's GPUs together. Each rises and falls with it in proportion to its own
-- average until the busiest is full, and the rest of the use goes to the GPUs that have room for it.
INSERT INTO apportioned
SELECT holding, since, until, charged, lease, fraction, is_first, suspended, measured,
    average * rise + (1 - average * rise)
        * greatest(piece_average - run_average * rise, 0) / greatest(1 - run_average * rise, 1e-9)
FROM (
    SELECT by_time.*,
        coalesce(timed_suspended, even_suspended) AS suspended,
        coalesce(timed_measured, even_measured) AS measured,
        if(timed_measured > 0, least(timed_used / timed_measured, 1), run_average) AS piece_average,
        if(run_average > 0, least(piece_average / run_average, 1 / busiest_average), 1) AS rise
    FROM by_time LEFT JOIN by_timeline USING (piece));

DROP TABLE run_pieces;
DROP TABLE timelines;
