"""Text from outside, and text for people.

display        makes other people's text safe to print
files          tells text files from others
locations      paths and URLs
passwords      masks passwords by their form
redaction      masks the secrets that this process knows
secret_names   tells by a name that its value is secret
units          durations, sizes and amounts
"""
