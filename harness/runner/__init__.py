"""From checked settings to journalled turns: the plan, the tasks and the sweep."""
