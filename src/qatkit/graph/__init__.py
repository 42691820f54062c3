"""Recording a model, the plan that passes make of it, and running that plan on the user's own module."""
