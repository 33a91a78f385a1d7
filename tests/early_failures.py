"""A plug-in that prints each failure at once, so that a log has it while the suite still runs."""

import pytest


class EarlyFailures:
    def __init__(self, config):
        self._config = config

    @pytest.hookimpl(trylast=True)
    def pytest_runtest_logreport(self, report):
        if report.failed:
            terminal = self._config.pluginmanager.get_plugin("terminalreporter")
            terminal.write_line("")
            terminal.write_sep("_", f"{report.nodeid} has failed")
            terminal.write_line(report.longreprtext)
            terminal.flush()
