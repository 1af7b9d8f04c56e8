"""Private. Makes one diagnosis of a job that runs on several hosts.

One monitor is the coordinator. It sends heartbeats to all hosts, and when one has news it runs a round: it
gathers every host's snapshots, diagnoses them, and sends each host its commands. Every monitor, the
coordinator's too, has an agent that answers those calls.

Read `_node.py` first. It joins the parts: `_election.py` (who coordinates), `_schedule.py` (when a round
begins), `_gather.py` (heartbeats and rounds), `_coordinator.py` (the diagnosis) and `_agent.py`.
`_handover.py`, `_leavers.py` and `_command_sender.py` pass on what a host knows before it may be taken away.

What always holds here:
- No single host is needed. Any monitor can become the coordinator, and two at once do no harm.
- A healthy job costs little more than heartbeats: snapshots travel only after news.
- A host that has finished, or that has never answered, is never called unreachable.
"""
