"""The code for results and workflows that senders, workers and operators' commands share."""
