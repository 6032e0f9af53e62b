"""Each rule is one function in one of these files. `finding.rule` says how to write one."""
