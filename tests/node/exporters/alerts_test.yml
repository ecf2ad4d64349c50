rule_files:
  - ../../../condor_gpu_monitor/share/prometheus-alerts.yml
evaluation_interval: 1m
tests:
  - name: a job that stays idle, and one that goes back to work
    interval: 1m
    input_series:
      - series: condor_gpu_job_idle_since_timestamp_seconds{instance="node1", job_id="7.0", owner="user1"}
        values: 0x40
      - series: condor_gpu_job_idle_since_timestamp_seconds{instance="node1", job_id="8.0", owner="user2"}
        values: 0x28 stale
    alert_rule_test:
      - {eval_time: 29m, alertname: CondorGpuIdleAllocation}
      - eval_time: 31m
        alertname: CondorGpuIdleAllocation
        exp_alerts:
          - exp_labels: {severity: warning, instance: node1, job_id: "7.0", owner: user1}
            exp_annotations: {summary: Job 7.0 of user1 leaves its GPUs idle on node1}

  - name: a context that stays, and one that goes
    interval: 1m
    input_series:
      - {series: 'condor_gpu_stale_contexts{instance="node1", gpu="0"}', values: 1x20}
      - {series: 'condor_gpu_stale_contexts{instance="node1", gpu="1"}', values: 1x5 0x15}
    alert_rule_test:
      - {eval_time: 9m, alertname: CondorGpuStaleContext}
      - eval_time: 11m
        alertname: CondorGpuStaleContext
        exp_alerts:
          - exp_labels: {severity: warning, instance: node1, gpu: "0"}
            exp_annotations: {summary: A process of no running job is on GPU 0 of node1}

  - name: a GPU that hangs and is then lost, and one that vanishes; not a pause, a slice or a silent node
    interval: 1m
    input_series:
      - {series: 'condor_gpu_monitor_paused{instance="node1"}', values: 0x20}
      - {series: 'condor_gpu_health{instance="node1", gpu="0", uuid="a", state="hung"}', values: 0x4 1 0x14}
      - {series: 'condor_gpu_health{instance="node1", gpu="0", uuid="a", state="lost"}', values: 0x5 1x14}
      - {series: 'condor_gpu_health{instance="node1", gpu="2", uuid="c", state="paused"}', values: 1x20}
      - {series: 'condor_gpu_info{instance="node1", gpu="1", uuid="b"}', values: 1x4 stale}
      - {series: 'condor_gpu_info{instance="node1", gpu="2", uuid="c"}', values: 1x20}
      - {series: 'condor_gpu_info{instance="node1", gpu="2.3", uuid="d", parent_uuid="c"}', values: 1x4 stale}
      - {series: 'condor_gpu_info{instance="node2", gpu="0", uuid="e"}', values: 1x4 stale}
    alert_rule_test:
      - {eval_time: 6m, alertname: CondorGpuLost}
      - eval_time: 7m
        alertname: CondorGpuLost
        exp_alerts:
          - exp_labels: {severity: critical, instance: node1, gpu: "0", uuid: a}
            exp_annotations: {summary: GPU 0 of node1 does not answer}
          - exp_labels: {severity: critical, instance: node1, gpu: "1", uuid: b}
            exp_annotations: {summary: GPU 1 of node1 does not answer}

  - name: a stopped monitor, a text file that is not rewritten, an exporter that is gone, and a healthy node
    interval: 1m
    input_series:
      - {series: 'condor_gpu_monitor_up{instance="stopped"}', values: 1 0x20}
      - {series: 'condor_gpu_monitor_last_update_timestamp_seconds{instance="stopped"}', values: 0x20}
      - {series: 'condor_gpu_monitor_up{instance="frozen"}', values: 1x20}
      - {series: 'condor_gpu_monitor_last_update_timestamp_seconds{instance="frozen"}', values: 0x20}
      - {series: 'condor_gpu_monitor_up{instance="gone"}', values: 1 stale}
      - {series: 'condor_gpu_monitor_up{instance="well"}', values: 1x20}
      - {series: 'condor_gpu_monitor_last_update_timestamp_seconds{instance="well"}', values: 0+60x20}
    alert_rule_test:
      - {eval_time: 5m, alertname: CondorGpuMonitorSilent}
      - eval_time: 12m
        alertname: CondorGpuMonitorSilent
        exp_alerts:
          - exp_labels: {severity: critical, instance: stopped}
            exp_annotations: {summary: No GPU readings come from stopped}
          - exp_labels: {severity: critical, instance: frozen}
            exp_annotations: {summary: No GPU readings come from frozen}
          - exp_labels: {severity: critical, instance: gone}
            exp_annotations: {summary: No GPU readings come from gone}

  - name: an internal error alerts for an hour
    interval: 1m
    input_series:
      - {series: 'condor_gpu_monitor_last_internal_error_timestamp_seconds{instance="node1"}', values: 0x70}
    alert_rule_test:
      - eval_time: 59m
        alertname: CondorGpuMonitorInternalError
        exp_alerts:
          - exp_labels: {severity: warning, instance: node1}
            exp_annotations: {summary: The GPU monitor of node1 had an internal error; its log has the traceback}
      - {eval_time: 61m, alertname: CondorGpuMonitorInternalError}

  - name: throttling that comes and goes across two jobs, and a brake; not one short spell, or the power cap
    interval: 1m
    input_series:
      - {series: 'condor_gpu_throttle_thermal_ratio{instance="node1", gpu="0", job_id="1.0"}', values: 1x5 stale}
      - {series: 'condor_gpu_throttle_thermal_ratio{instance="node1", gpu="0", job_id="2.0"}', values: _x6 0 1x9}
      - {series: 'condor_gpu_throttle_thermal_ratio{instance="node1", gpu="1"}', values: 0x15}
      - {series: 'condor_gpu_throttle_hardware_ratio{instance="node1", gpu="1"}', values: 1x15}
      - {series: 'condor_gpu_throttle_thermal_ratio{instance="node1", gpu="2"}', values: 1x3 0x12}
      - {series: 'condor_gpu_throttle_power_cap_ratio{instance="node1", gpu="2"}', values: 1x15}
    alert_rule_test:
      - {eval_time: 9m, alertname: CondorGpuThrottled}
      - eval_time: 11m
        alertname: CondorGpuThrottled
        exp_alerts:
          - exp_labels: {severity: warning, instance: node1, gpu: "0"}
            exp_annotations: {summary: Heat or a fault of power slows GPU 0 of node1}
          - exp_labels: {severity: warning, instance: node1, gpu: "1"}
            exp_annotations: {summary: Heat or a fault of power slows GPU 1 of node1}

  - name: GPU 0 has each fault of memory and link, and GPU 1 only old errors, few replays and warm memory
    interval: 1m
    input_series:
      - {series: 'condor_gpu_unfit{instance="node1", gpu="0", cause="xid"}', values: 1x20}
      - {series: 'condor_gpu_memory_temperature_celsius{instance="node1", gpu="0", job_id="1.0"}', values: 96x20}
      - {series: 'condor_gpu_memory_temperature_celsius{instance="node1", gpu="1"}', values: 95x20}
      - {series: 'condor_gpu_memory_temperature_limit_celsius{instance="node1", gpu="0"}', values: 95x20}
      - {series: 'condor_gpu_memory_temperature_limit_celsius{instance="node1", gpu="1"}', values: 95x20}
      - {series: 'condor_gpu_remap_pending{instance="node1", gpu="0"}', values: 1x20}
      - {series: 'condor_gpu_remap_pending{instance="node1", gpu="1"}', values: 0x20}
      - {series: 'condor_gpu_ecc_uncorrected_errors_total{instance="node1", gpu="0"}', values: 0x5 1x15}
      - {series: 'condor_gpu_ecc_uncorrected_errors_total{instance="node1", gpu="1"}', values: 7x5 0x15}
      - {series: 'condor_gpu_pcie_replays_total{instance="node1", gpu="0"}', values: 0+40x20}
      - {series: 'condor_gpu_pcie_replays_total{instance="node1", gpu="1"}', values: 9000+10x20}
    alert_rule_test:
      - eval_time: 18m
        alertname: CondorGpuUnfit
        exp_alerts:
          - exp_labels: {severity: critical, instance: node1, gpu: "0", cause: xid}
            exp_annotations: {summary: GPU 0 of node1 should get no new job (xid)}
      - eval_time: 18m
        alertname: CondorGpuMemoryHot
        exp_alerts:
          - exp_labels: &first {severity: warning, instance: node1, gpu: "0"}
            exp_annotations: {summary: The memory of GPU 0 of node1 is hotter than its maker allows}
      - eval_time: 18m
        alertname: CondorGpuRemapPending
        exp_alerts:
          - exp_labels: *first
            exp_annotations: {summary: GPU 0 of node1 needs a reset to replace a faulty row of memory}
      - eval_time: 18m
        alertname: CondorGpuEccErrors
        exp_alerts:
          - exp_labels: *first
            exp_annotations: {summary: GPU 0 of node1 had an uncorrected memory error}
      - eval_time: 18m
        alertname: CondorGpuPcieReplays
        exp_alerts:
          - exp_labels: *first
            exp_annotations: {summary: The PCIe link of GPU 0 of node1 repeats many packets}
