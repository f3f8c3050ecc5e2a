"""Memory that two processes can reach, on the host or on a GPU, and how long it lives."""

# Set in the throwaway processes that try out device handles, which must be free to do the damage.
TRIAL_VARIABLE = "DEVSAFE_IPC_TRIAL"
