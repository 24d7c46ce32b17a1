# Added to compose.yaml by the check, so that looking up a stopped container's name asks no outside server.
services:
  orders-a: { dns: [127.0.0.1] }
  orders-b: { dns: [127.0.0.1] }
  proxy: { dns: [127.0.0.1] }
