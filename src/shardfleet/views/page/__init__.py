"""The web page of a run, live or saved as a report.

charts      draws bars, areas and lanes as SVG
details     slow shards, failures, first rows and events
documents   assembles whole pages
history     throughput, and a row for each consumer
progress    how far the run is, its pace and its cost
server      serves the live page
steps       a pipeline's steps
text        masks passwords in the page's text, and shortens it
"""
