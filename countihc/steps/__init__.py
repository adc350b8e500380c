"""One module for each rule, named as the rule. The parameters of its `run_<rule>` are the command's options."""
