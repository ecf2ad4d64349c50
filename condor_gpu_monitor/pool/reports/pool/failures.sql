-- How often jobs fail on each machine and each GPU, beside how often the same owners' jobs fail elsewhere.
-- A place is a GPU, or with `gpu` NULL a whole machine. Only runs that ended by themselves count.

CREATE OR REPLACE TABLE failures_by_owner AS
WITH exits AS (
    SELECT DISTINCT run, coalesce(owner, '') AS owner, machine, gpu, ended, outcome = 'failed' AS is_failure
    FROM allocations
    WHERE selected AND NOT flocked AND outcome IN ('completed', 'failed') AND machine NOTNULL)
SELECT machine, gpu, owner, count(*) AS runs, count_if(is_failure) AS failed,
    max(ended) FILTER (is_failure) AS last_failure,
    max(ended, 10) FILTER (NOT is_failure) AS last_successes
FROM (FROM exits WHERE gpu NOTNULL UNION ALL SELECT DISTINCT * REPLACE (NULL AS gpu) FROM exits)
GROUP BY ALL;

SET VARIABLE named_machines = []::TEXT[];

-- An owner counts for at most 20 runs, so that one broken sweep can't decide. The rate of an owner with few
-- runs elsewhere leans toward the pool's, which is taken to be at least 1%. A place on which the last ten
-- runs completed has been repaired.
CREATE OR REPLACE VIEW failures_by_place AS
WITH judged AS (FROM failures_by_owner WHERE NOT list_contains(getvariable('named_machines'), machine)),
owners AS (
    SELECT owner, sum(runs) AS owner_runs, sum(failed) AS owner_failed
    FROM judged WHERE gpu IS NULL GROUP BY owner),
compared AS (
    SELECT f.*, least(runs, 20) AS weight, failed / runs AS rate,
        (SELECT sum(owner_runs) FROM owners) - sum(runs) OVER place AS runs_elsewhere,
        (SELECT sum(owner_failed) FROM owners) - sum(failed) OVER place AS failed_elsewhere,
        max(last_failure) OVER place AS latest
    FROM judged f WINDOW place AS (PARTITION BY machine, gpu)),
rated AS (
    SELECT *, greatest((owner_failed - failed + 2 * failed_elsewhere / runs_elsewhere)
        / (owner_runs - runs + 2), 0.01) AS usual_rate
    FROM compared JOIN owners USING (owner) WHERE runs_elsewhere >= 10)
SELECT machine, gpu, sum(runs)::BIGINT AS runs, sum(failed)::BIGINT AS failed,
    count_if(rate > 2 * usual_rate)::BIGINT AS owners,
    sum(weight * rate) AS observed, sum(weight * usual_rate) AS expected, sum(weight)::BIGINT AS weight,
    coalesce(sum(len([moment FOR moment IN last_successes IF moment > latest])), 0) < 10 AS still_fails
FROM rated GROUP BY machine, gpu;
