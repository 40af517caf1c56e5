"""In the head: keeping each deployment's replicas running, through rollouts and autoscaling.

Start with `_controller.py`, and then `_deployment.py`.
"""
