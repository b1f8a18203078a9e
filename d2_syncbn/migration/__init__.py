"""What exists only to open the files that earlier releases have stored.

=================  ==============================================  ===============
module             opens                                           format versions
=================  ==============================================  ===============
`checkpoints`      the trainer's state                             1 to 4
`records`          run.json                                        1 to 5
`configs`          dumped configs with keys that are gone          1 to 5
`holdout`          runs that hold images out by name alone         1 to 4
`pickled_layers`   layers and batches pickled on virtual ranks     2 to 4
`pickled_models`   models pickled with parts that are now gone     1 to 4
`moved_names`      any pickle or dump that names a module's path   1 to 5
=================  ==============================================  ===============
"""
