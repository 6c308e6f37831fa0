"""Whole cohorts: plan what is missing, make it, and keep records from which a broken run resumes."""

from ptrt.runtime.cohort.batch import Cohort, Outcome
from ptrt.runtime.cohort.preparation import Prepared, prepare_cohort
from ptrt.runtime.cohort.records import Record

__all__ = ["Cohort", "Outcome", "Prepared", "Record", "prepare_cohort"]
