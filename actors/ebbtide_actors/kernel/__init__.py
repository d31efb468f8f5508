"""What actors run on: mailboxes, threads, leases, the memory bound and logs."""
