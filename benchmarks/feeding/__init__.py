"""One job, which prepares rows on the CPU and feeds them to one model, written for each system."""
