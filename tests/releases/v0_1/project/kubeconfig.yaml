# The test puts the port of a socket of its own in place of PORT.
clusters: [{ name: demo, cluster: { server: "http://127.0.0.1:PORT" } }]
users: [{ name: demo, user: { token: unused } }]
contexts: [{ name: demo, context: { cluster: demo, user: demo } }]
