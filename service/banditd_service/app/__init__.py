"""What joins the store and the statistics: queues, audits and upkeep."""
