"""What a task concludes: findings, and the tables and charts beside them."""
