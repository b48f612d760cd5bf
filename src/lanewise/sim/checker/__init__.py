"""Finds accesses that nothing orders, from the effects that instruction records declare.

Time is one counter for the whole launch. Every access leaves an epoch: the time, the line, and who made it. Every lane
has a clock, a row of times with a column for each actor of its cluster, which says up to when that actor's accesses are
known to be over. Barriers, flags and fences move that knowledge about. When two accesses meet in a byte, the later one
looks up the earlier one's epoch in its own clock:

    thread 0   time 5   stage[0] = x        the shadow of stage[0] holds (5, thread 0)
    all        time 6   sync_threads()      all lanes now share one clock, with 6 in every thread's column
    thread 9   time 7   y = stage[0]        6 >= 5, so the read is ordered; without the barrier it would find 0

So a finding does not depend on which thread happened to run first. `docs/checker.md` states the rules.
"""
