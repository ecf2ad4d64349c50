-- Puts the vacant time of some reservations on devices. It runs for the named GPUs, and then for the counts.
-- `leased_devices` and `placed_reservations` give the same `scope` to reservations and the devices that fit them.

-- A lease keeps free GPUs first, and last those that the samples show to be of no use to it.
CREATE OR REPLACE TABLE contested AS
SELECT u.*, scope, NULL::INT AS reservation, coalesce(list_position(
    ['free', 'stranded', 'closed', 'draining', 'unknown', 'blocked', 'claimed'], cause), 9) AS turn
FROM unheld u JOIN leased_devices USING (device) WHERE cause != 'leased'
UNION ALL BY NAME
SELECT reservation, scope, lease, owner, acct_group, project, machine, gpu, model, profile, share, since, until,
    gpus AS amount
FROM lease_allocations JOIN placed_reservations USING (reservation) WHERE selected;

DELETE FROM unheld WHERE cause != 'leased' AND device IN (SELECT device FROM leased_devices);

-- At each moment, the devices' unheld parts and the vacancies are each laid end to end, and paired off.
CREATE OR REPLACE TABLE paired AS
SELECT *, sum(amount) OVER (PARTITION BY segment, reservation IS NULL ORDER BY reservation, turn, device, cause, owner
        ROWS UNBOUNDED PRECEDING) AS reach,
    coalesce(sum(amount) FILTER (reservation IS NULL) OVER (PARTITION BY segment), 0) AS supply,
    coalesce(sum(amount) FILTER (reservation NOTNULL) OVER (PARTITION BY segment), 0) AS vacant
FROM segments('contested');

INSERT INTO unheld BY NAME
SELECT * EXCLUDE (reservation, turn, segment, reach, supply, vacant) REPLACE (least(amount, reach - vacant) AS amount)
FROM paired WHERE reservation IS NULL AND reach - vacant > 1e-6
UNION ALL BY NAME
FROM (
    SELECT d.device, d.gpu, d.machine, d.model, d.profile, d.share, d.since, d.until, 'leased' AS cause,
        v.lease, v.owner, v.acct_group, v.project,
        least(d.reach, v.reach) - greatest(d.reach - d.amount, v.reach - v.amount) AS amount
    FROM (FROM paired WHERE reservation IS NULL) d JOIN (FROM paired WHERE reservation NOTNULL) v USING (segment))
WHERE amount > 1e-6
-- Before the first sample, no device is known. After it, a lease has no more GPUs than there were.
UNION ALL BY NAME
SELECT gpu, machine, model, profile, share, since, until, 'leased' AS cause, lease, owner, acct_group, project, amount
FROM paired WHERE reservation NOTNULL AND until <= getvariable('sampled_since');
