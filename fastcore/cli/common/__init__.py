"""What several commands use: errors, flags, the job's processes and the free memory."""
