"""A queue that is made of several of the broker's queues, and looks like one from above.

Each level of `priority` is a sub-queue. On a broker that cannot take turns among tenants, so is
each of a few buckets of tenants. `SubQueueBroker` wraps every backend, and the backends see only
ordinary queues.
"""
