"""What pools, data workers and ranks share: child processes, threads and pickling.

    owner                          template (has imported torch, has run nothing)
      |  start(): sockets  ----->    |
      |                              |  fork
      |  <----- channel ----->     child        prints, warnings, replies and errors come back
      |  <----- pid, exit code --    |

If the owner dies, the template kills every child. If the template dies, the children end
themselves. Where forking is unsafe there is no template, and a child is a fresh interpreter.
"""
