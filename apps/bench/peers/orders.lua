-- wrk -t2 -c64 -d10s -s orders.lua http://127.0.0.1:PORT
-- Each request places an order under a new idempotency key.

-- `selvage-bench compare` sets these three first.
local path = path or "/orders"
local skus = skus or 1000
local mixed = mixed or false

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

local function line(sku, quantity)
  return string.format('{"sku":"sku-%d","quantity":%d}', sku, quantity)
end

-- Sizes are log-normal, with a median of 12 lines and a mean of 20.
local function basket()
  local normal = math.sqrt(-2 * math.log(1 - math.random())) * math.cos(2 * math.pi * math.random())
  local size = math.min(math.ceil(12 * math.exp(normal)), 200, skus)
  local lines, chosen = {}, {}
  while #lines < size do
    -- Zipf's law with an exponent of 0.5. The prime scatters the best sellers over the catalogue.
    local rank = math.floor(skus * math.random() ^ 2)
    local sku = (rank + 1) * 7919 % skus
    if not chosen[sku] then
      chosen[sku] = true
      lines[#lines + 1] = line(sku, math.random(1, 12))
    end
  end
  return table.concat(lines, ",")
end

function request()
  sent = sent + 1
  wrk.headers["Idempotency-Key"] = prefix .. "-" .. sent
  local items = mixed and basket() or line(math.random(0, skus - 1), 1)
  return wrk.format("POST", path, nil, '{"customer":"c1","items":[' .. items .. "]}")
end
