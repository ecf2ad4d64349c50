-- The results of leases.sql and unknown_devices.sql, in the tables that the next steps read.

INSERT INTO leased_holdings
SELECT holding, since, until, charged, lease, fraction
FROM fills WHERE holding IS NOT NULL
QUALIFY count(lease) OVER (PARTITION BY holding) > 0;

-- Adjoining intervals in which nothing changes are one row.
INSERT INTO vacancies BY NAME
WITH states AS (
    SELECT reservation, since, until, unnest([gpus, down]) AS gpus, unnest([false, true]) AS is_down
    FROM vacant_gpus),
chained AS (
    SELECT *, round(until - sum(until - since) OVER (PARTITION BY reservation, gpus, is_down ORDER BY since), 3) AS chain
    FROM states WHERE gpus > 1e-3),
merged AS (SELECT reservation, gpus, is_down, chain, min(since) AS since, max(until) AS until FROM chained GROUP BY ALL)
SELECT reservation, lease, owner, acct_group, project, machine, gpu, model, profile, share, m.since, m.until,
    if(is_down, 0, m.gpus) AS gpus, if(is_down, m.gpus, 0) AS gpus_down
FROM merged m JOIN reservations USING (reservation);

DROP TABLE fills;
