-- wrk -t2 -c64 -d10s -s orders.lua http://127.0.0.1:PORT
-- Each request orders one unit of a random SKU under a new idempotency key.

-- `selvage-bench compare` sets these two first.
local path = path or "/orders"
local skus = skus or 1000

local prefix
local sent = 0

function init()
  -- A random prefix keeps keys distinct between threads and between runs.
  local source = assert(io.open("/dev/urandom", "rb"))
  prefix = source:read(8):gsub(".", function(byte)
    return string.format("%02x", byte:byte())
  end)
  source:close()
  math.randomseed(tonumber(prefix:sub(1, 8), 16))
  wrk.headers["Content-Type"] = "application/json"
end

function request()
  sent = sent + 1
  wrk.headers["Idempotency-Key"] = prefix .. "-" .. sent
  local body = string.format(
    '{"customer":"c1","items":[{"sku":"sku-%d","quantity":1}]}', math.random(0, skus - 1))
  return wrk.format("POST", path, nil, body)
end
