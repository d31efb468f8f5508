"""What the sections share: workloads, contenders, targets and the report."""
