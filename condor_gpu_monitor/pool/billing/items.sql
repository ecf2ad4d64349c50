-- What each job and each lease cost its payer. It reads the view that Pricing.create_priced_view makes.
CREATE OR REPLACE TABLE items AS
SELECT payer, owner, global_job_id, job_id, schedd, if(run ISNULL, lease, NULL) AS lease,
    min(if(started = 0, NULL, since)) AS since, max(if(started = 0, NULL, until)) AS until,
    round(fsum(billed) / 3600, 9) AS hours, fsum(cost)::DECIMAL(38, 8) AS cost
FROM priced WHERE NOT flocked GROUP BY ALL;
