"""What every run gets, whatever its workload."""
