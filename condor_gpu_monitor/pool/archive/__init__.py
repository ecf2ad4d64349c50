"""The archive: Parquet files of job ads, runs and GPU states that outlive HTCondor's own records."""
