"""The globalisation of SQP: funnel, line search, penalty steering and feasibility restoration."""
