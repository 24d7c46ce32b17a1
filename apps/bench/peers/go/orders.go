package main

import (
	"context"
	_ "embed"
	"encoding/json"
	"errors"
	"fmt"
	"log"
	"net/http"
	"slices"
	"strings"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgxpool"
)

const poolSize = 16

//go:embed orders.sql
var schema string

const insertOrder = `
WITH placed AS (
    INSERT INTO orders (idempotency_key, customer, skus, quantities, prices_cents)
    VALUES ($1, $2, $3, $4, ARRAY(
        SELECT (SELECT price_cents FROM inventory WHERE sku = wanted) FROM unnest($3::text[]) AS wanted))
    RETURNING id, prices_cents
), event AS (
    INSERT INTO outbox (order_id, topic) SELECT id, 'order.placed' FROM placed
)
SELECT id, prices_cents FROM placed`

const takeStock = `UPDATE inventory SET available = available - $2 WHERE sku = $1`

const findOrder = `
SELECT id, customer, skus, quantities, prices_cents FROM orders WHERE idempotency_key = $1`

type line struct {
	SKU        string `json:"sku"`
	Quantity   int64  `json:"quantity"`
	PriceCents int64  `json:"price_cents"`
}

// An order as it is stored. Its SKUs are distinct and sorted, which is the order of locking.
type order struct {
	id                 int64
	customer           string
	skus               []string
	quantities, prices []int64
}

type shop struct{ pool *pgxpool.Pool }

func serveOrders(port uint16, url string) error {
	ctx := context.Background()
	config, err := pgxpool.ParseConfig(url)
	if err != nil {
		return err
	}
	config.MinConns, config.MaxConns = poolSize, poolSize
	// Otherwise PostgreSQL plans a statement that takes arrays again for every order.
	config.ConnConfig.RuntimeParams["plan_cache_mode"] = "force_generic_plan"
	config.ConnConfig.RuntimeParams["enable_seqscan"] = "off"
	pool, err := pgxpool.NewWithConfig(ctx, config)
	if err != nil {
		return err
	}
	if _, err := pool.Exec(ctx, schema); err != nil {
		return err
	}
	mux := http.NewServeMux()
	mux.HandleFunc("POST /orders", shop{pool}.place)
	return http.ListenAndServe(fmt.Sprintf("127.0.0.1:%d", port), mux)
}

func (s shop) place(w http.ResponseWriter, r *http.Request) {
	key := r.Header.Get("Idempotency-Key")
	if key == "" {
		refuse(w, http.StatusBadRequest, "missing Idempotency-Key")
		return
	}
	o, ok := readOrder(r)
	if !ok {
		refuse(w, http.StatusUnprocessableEntity, "nothing to order")
		return
	}

	// A batch is one round trip and one transaction. Stock comes last, to hold its locks briefly.
	var batch pgx.Batch
	batch.Queue(insertOrder, key, o.customer, o.skus, o.quantities).
		QueryRow(func(row pgx.Row) error { return row.Scan(&o.id, &o.prices) })
	for i, sku := range o.skus {
		batch.Queue(takeStock, sku, o.quantities[i])
	}
	// Cancelling a query would cost pgx its connection.
	ctx := context.WithoutCancel(r.Context())
	err := s.pool.SendBatch(ctx, &batch).Close()

	switch brokenConstraint(err) {
	case "orders_idempotency_key_key":
		s.replay(ctx, w, key, o)
	case "orders_prices_cents_check":
		refuse(w, http.StatusUnprocessableEntity, "unknown SKU")
	case "inventory_available_check":
		refuse(w, http.StatusConflict, "out of stock")
	default:
		if err != nil {
			fail(w, err)
			return
		}
		o.answer(w, http.StatusCreated)
	}
}

// replay answers with the order that was already placed under key.
func (s shop) replay(ctx context.Context, w http.ResponseWriter, key string, asked order) {
	var o order
	err := s.pool.QueryRow(ctx, findOrder, key).Scan(&o.id, &o.customer, &o.skus, &o.quantities, &o.prices)
	switch {
	case err != nil:
		fail(w, err)
	case o.customer == asked.customer && slices.Equal(o.skus, asked.skus) &&
		slices.Equal(o.quantities, asked.quantities):
		o.answer(w, http.StatusOK)
	default:
		refuse(w, http.StatusUnprocessableEntity, "the key was used for another order")
	}
}

func readOrder(r *http.Request) (o order, ok bool) {
	var body struct {
		Customer string
		Items    []struct {
			SKU      string
			Quantity uint32
		}
	}
	if json.NewDecoder(r.Body).Decode(&body) != nil {
		return o, false
	}
	lines := make([]line, len(body.Items))
	for i, item := range body.Items {
		if item.Quantity == 0 {
			return o, false
		}
		lines[i] = line{SKU: item.SKU, Quantity: int64(item.Quantity)}
	}
	slices.SortFunc(lines, func(a, b line) int { return strings.Compare(a.SKU, b.SKU) })
	o.customer = body.Customer
	for i, l := range lines {
		if i > 0 && l.SKU == lines[i-1].SKU {
			o.quantities[len(o.quantities)-1] += l.Quantity
		} else {
			o.skus, o.quantities = append(o.skus, l.SKU), append(o.quantities, l.Quantity)
		}
	}
	return o, len(lines) > 0
}

func (o order) answer(w http.ResponseWriter, status int) {
	body := struct {
		ID         int64  `json:"id"`
		Customer   string `json:"customer"`
		Items      []line `json:"items"`
		TotalCents int64  `json:"total_cents"`
	}{ID: o.id, Customer: o.customer, Items: make([]line, len(o.skus))}
	for i, sku := range o.skus {
		body.Items[i] = line{sku, o.quantities[i], o.prices[i]}
		body.TotalCents += o.quantities[i] * o.prices[i]
	}
	writeJSON(w, status, body)
}

func brokenConstraint(err error) string {
	if refusal, ok := errors.AsType[*pgconn.PgError](err); ok {
		return refusal.ConstraintName
	}
	return ""
}

func fail(w http.ResponseWriter, err error) {
	log.Print("database: ", err)
	refuse(w, http.StatusInternalServerError, "database error")
}

func refuse(w http.ResponseWriter, status int, reason string) {
	writeJSON(w, status, map[string]string{"error": reason})
}

func writeJSON(w http.ResponseWriter, status int, body any) {
	w.Header().Set("Content-Type", "application/json")
	w.WriteHeader(status)
	json.NewEncoder(w).Encode(body)
}
