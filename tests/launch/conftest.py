from support.command_line import *  # noqa: F403
