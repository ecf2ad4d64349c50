-- One row for each run, with its hours within the period. `priced` is `allocations` with a cost.
CREATE VIEW run_rows AS
WITH several_devices AS (
    SELECT run, string_agg(gpu_id, ',' ORDER BY position) AS all_ids,
        array_to_string(list_sort(list(DISTINCT model_name)), ',') AS all_models
    FROM (SELECT DISTINCT run, position, gpu_id, model_name FROM priced WHERE run_gpus > 1)
    GROUP BY run),
sums AS (
    SELECT run, global_job_id, job_id, number, schedd, owner, submitter, acct_group, project, machine, outcome,
        reason, submitted, started, ended, run_gpus, stands_for, attributes,
        if(run_gpus > 1, NULL, gpu_id) AS one_id, if(run_gpus > 1, NULL, model_name) AS one_model,
        max(wait) AS wait, fsum(held) AS held, fsum(used) AS used, fsum(idle) AS idle,
        fsum(unmeasured) AS unmeasured, fsum(lost) AS lost, max(memory) AS memory, min(lease) AS lease,
        if(bool_or(run_joules > 0 OR run_without_energy = 0), fsum(joules), NULL) AS joules,
        if(count(cost) = count(*), fsum(cost), NULL) AS cost
    FROM priced WHERE run NOTNULL GROUP BY ALL)
SELECT global_job_id AS GlobalJobId, job_id AS JobId,
    try_cast(split_part(job_id, '.', 1) AS BIGINT) AS ClusterId,
    try_cast(split_part(job_id, '.', 2) AS BIGINT) AS ProcId,
    number AS Run, stands_for AS Runs, schedd AS Schedd, owner AS Owner, submitter AS User,
    acct_group AS "Group", project AS Project, machine AS Machine,
    nullif(coalesce(one_model, all_models), '') AS Model, coalesce(one_id, all_ids) AS GPUIds,
    outcome AS Outcome, reason AS Reason,
    submitted AS Submitted, nullif(started, 0) AS Start, if(started > 0, ended, NULL) AS "End",
    wait AS WaitSeconds, run_gpus AS GPUs,
    round(held / 3600, 9) AS GPUHoursAllocated, round(used / 3600, 9) AS GPUHoursUsed,
    round(idle / 3600, 9) AS GPUHoursIdle, round(unmeasured / 3600, 9) AS GPUHoursUnmeasured,
    round(lost / 3600, 9) AS GPUHoursLost, round(used / nullif(used + idle, 0), 6) AS Utilization,
    memory AS Memory, round(joules / 3.6e6, 9) AS EnergyKWh, lease AS Lease, cost::DECIMAL(28, 6) AS Cost,
    getvariable('currency') AS Currency, attributes
FROM sums LEFT JOIN several_devices USING (run);
