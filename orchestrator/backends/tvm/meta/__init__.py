"""Schedules for tensor expressions, from MetaSchedule. These modules import TVM."""
